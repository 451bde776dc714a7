"""How a release builds the draft model's backends."""

from __future__ import annotations

import inspect
from typing import Any

from nsa_plugin.serving.stock.protocols import DraftFactory, ModelRunner, ResolvedFlags

FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory"


def steps_of(backend: Any) -> list[Any]:
    """Return the backends that hold metadata: a draft backend's steps, or else `backend` itself."""
    return getattr(backend, "attn_backends", [backend])


def draft_factory(runner: ModelRunner, steps: int) -> DraftFactory:
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    if "server_args" in inspect.signature(DraftBackendFactory).parameters:
        return DraftBackendFactory(runner.server_args, runner, 1, steps)
    return DraftBackendFactory(runner, 1, steps)


def most_adaptive_tokens(flags: ResolvedFlags) -> int:
    from sglang.srt.speculative.adaptive_spec_params import resolve_candidate_steps_from_config

    return max(resolve_candidate_steps_from_config(flags.speculative_adaptive_config)) + 1


def backend_in(created: object) -> object:
    """Return the backend from a draft factory's result, which may be (name, backend)."""
    if isinstance(created, tuple):
        _name, created = created
    return created

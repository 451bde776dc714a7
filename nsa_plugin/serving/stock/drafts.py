"""The draft model's backends and its depth."""

from __future__ import annotations

from typing import Any

from nsa_plugin.serving.stock.protocols import ResolvedFlags
from nsa_plugin.serving.stock.seam import calls

ADAPTIVE_STEPS = calls(
    "sglang.srt.speculative.adaptive_spec_params.resolve_candidate_steps_from_config",
    "cfg_path",
    "It says how deep adaptive speculation may draft.",
)


def steps_of(backend: Any) -> list[Any]:
    """Return the backends that hold metadata: a draft backend's steps, or else `backend` itself."""
    return getattr(backend, "attn_backends", [backend])


def step_number(backend: Any) -> int | None:
    """Return which of the draft's steps a backend serves, if it serves one."""
    return backend.speculative_step_id if backend.speculative_num_steps else None


def max_adaptive_tokens(flags: ResolvedFlags) -> int:
    return max(ADAPTIVE_STEPS(flags.speculative_adaptive_config)) + 1

"""How a release resolves the operator's flags, and where it keeps the result."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import ModelConfig, ResolvedFlags, ServerArgs
from nsa_plugin.serving.stock.seam import calls, first_misfit, reads, wraps, writes

MODULE = "sglang.srt.server_args"
RESOLVER = wraps(
    f"{MODULE}.ServerArgs.resolve_once|__post_init__",
    "",
    "Our name must be out of the flags before SGLang derives anything from them.",
)
_MODEL_CONFIG = calls(
    "sglang.srt.arg_groups.model_override_base.model_config_of",
    "server_args?",
    "It describes the model.",
    older_path=f"{MODULE}.ServerArgs.get_model_config",
)
_RESOLVED = calls(
    "sglang.srt.arg_groups.overrides.resolved_view", "server_args", "It shows the resolved flags."
)
_VARIABLES = reads("sglang.srt.environ.envs", "It has SGLang's environment variables.")
SEAMS = (_MODEL_CONFIG, _RESOLVED, _VARIABLES)
DETERMINISTIC_LISTS = (
    writes(
        f"{MODULE}.DETERMINISTIC_ATTENTION_BACKEND_CHOICES",
        "While our flags resolve, it admits the sparse backends.",
    ),
    writes(
        f"{MODULE}.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND",
        "While our flags resolve, it keeps the prefix cache on for them.",
    ),
)


def needs_resolving(server_args: ServerArgs) -> bool:
    """Newer releases call the resolver again in each worker. A placeholder has no model."""
    is_placeholder = server_args.model_path.lower() in ("none", "dummy")
    return not is_placeholder and not getattr(server_args, "_resolution_finished", False)


def model_config(server_args: ServerArgs) -> ModelConfig:
    return _MODEL_CONFIG(server_args)


def resolved(server_args: ServerArgs) -> ResolvedFlags:
    return _RESOLVED(server_args)


def attention_tp_size(resolved: ResolvedFlags) -> int:
    """Return how many ranks share a layer's heads."""
    return resolved.tp_size // (attention_dp_size(resolved) * resolved.attn_cp_size)


def attention_dp_size(flags: ResolvedFlags) -> int:
    """Older releases have a switch, and newer ones a size."""
    switched = flags.dp_size if getattr(flags, "enable_dp_attention", False) else 1
    return max(switched, getattr(flags, "attn_dp_size", 1))


@contextlib.contextmanager
def deterministic_backends(names: Collection[str]) -> Iterator[None]:
    """Have SGLang accept backends for deterministic inference, with the prefix cache on.

    Only for now: afterwards it must go on refusing stock's backends of the same names.
    """
    with contextlib.ExitStack() as extended:
        for seam in () if first_misfit(DETERMINISTIC_LISTS) else DETERMINISTIC_LISTS:
            extended.enter_context(changes.extended(seam, names))
        yield


def variable(name: str) -> Any:
    """Return the value of one of SGLang's environment variables, or None if it has none such."""
    declared = getattr(_VARIABLES.get(), name, None)
    return None if declared is None else declared.get()


def is_on(name: str) -> bool:
    return bool(variable(name))

"""How a release resolves the operator's flags, and where it keeps the result."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import HfConfig, ResolvedFlags, ServerArgs
from nsa_plugin.serving.stock.seam import wraps, writes

MODULE = "sglang.srt.server_args"
RESOLVER = wraps(
    f"{MODULE}.ServerArgs.resolve_once|__post_init__",
    "",
    "Our name must become stock's before SGLang derives anything from it.",
)
_DETERMINISTIC_LISTS = (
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


def hf_config(server_args: ServerArgs) -> HfConfig:
    if hasattr(server_args, "get_model_config"):
        return server_args.get_model_config().hf_config
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(server_args).hf_config


def resolved(server_args: ServerArgs) -> ResolvedFlags:
    from sglang.srt.arg_groups.overrides import resolved_view

    return resolved_view(server_args)


def has_dp_attention(flags: ResolvedFlags) -> bool:
    """Older releases have a switch, and newer ones a size."""
    return getattr(flags, "enable_dp_attention", False) or getattr(flags, "attn_dp_size", 1) > 1


def has_lora(flags: ResolvedFlags) -> bool:
    return bool(flags.enable_lora or flags.lora_paths)


def is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return get_exec().deterministic.enable_deterministic_inference


@contextlib.contextmanager
def deterministic_backends(names: Collection[str]) -> Iterator[None]:
    """Have SGLang accept backends for deterministic inference, with the prefix cache on.

    Only for now: afterwards it must go on refusing stock's backends of the same names.
    """
    accepted, with_prefix_cache = _DETERMINISTIC_LISTS
    with changes.extended(accepted, names), changes.extended(with_prefix_cache, names):
        yield


def is_on(variable: str) -> bool:
    """Whether one of SGLang's environment switches is. A release may not have it."""
    from sglang.srt.environ import envs

    switch = getattr(envs, variable, None)
    return switch is not None and bool(switch.get())

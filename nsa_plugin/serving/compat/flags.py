"""How a release resolves the operator's flags, and where it keeps the result."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Collection, Iterator

from nsa_plugin.serving.protocols import HfConfig, ResolvedFlags, ServerArgs


def resolver() -> str:
    """Return the method that turns the operator's flags into the server's configuration."""
    path = "sglang.srt.server_args.ServerArgs"
    deferred = hasattr(pkgutil.resolve_name(path), "resolve_once")
    return f"{path}.{'resolve_once' if deferred else '__post_init__'}"


def hf_config(server_args: ServerArgs) -> HfConfig:
    if hasattr(server_args, "get_model_config"):
        return server_args.get_model_config().hf_config
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(server_args).hf_config


def resolved(server_args: ServerArgs) -> ResolvedFlags:
    from sglang.srt.arg_groups.overrides import resolved_view

    return resolved_view(server_args)


def has_dp_attention(flags: ResolvedFlags) -> bool:
    """From 0.5.22, the switch resolves to a size."""
    return flags.enable_dp_attention or getattr(flags, "attn_dp_size", 1) > 1


def is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return get_exec().deterministic.enable_deterministic_inference


@contextlib.contextmanager
def deterministic_backends(names: Collection[str]) -> Iterator[None]:
    """Have SGLang accept backends for deterministic inference, with the prefix cache on.

    Only for now: afterwards it must go on refusing stock's backends of the same names.
    """
    from sglang.srt import server_args

    lists = (
        server_args.DETERMINISTIC_ATTENTION_BACKEND_CHOICES,
        server_args.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND,
    )
    for accepted in lists:
        accepted.extend(names)
    try:
        yield
    finally:
        for accepted in lists:
            for name in names:
                accepted.remove(name)


def uses_glue_graph() -> bool:
    from sglang.srt.environ import envs

    switch = getattr(envs, "SGLANG_ENABLE_METADATA_GLUE_GRAPH", None)
    return switch is not None and switch.get()

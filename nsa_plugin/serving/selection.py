"""Recognise `nsa_plugin` in the server's flags, and hand stock's backends over when it is there.

SGLang decides many things by the name "dsa", most of them silently. So the name is rewritten to
that before the flags are resolved, and the choice travels to the workers as an attribute.
This module loads in every SGLang process, and imports nothing more until a backend is built.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from nsa_plugin.serving import versions
from nsa_plugin.serving.hooks import around
from nsa_plugin.settings import Settings, verify_every

NAME = "nsa_plugin"
SELECTED = "_nsa_plugin_selected"
_TARGET_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT_FLAG = "speculative_draft_attention_backend"


@functools.cache
def install() -> None:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices([NAME])
    ATTENTION_BACKENDS[NAME] = _refuse_unresolved
    around(versions.resolver(), _resolve)
    for name in ("dsa", "nsa", "dsv4"):
        if name in ATTENTION_BACKENDS:
            ATTENTION_BACKENDS[name] = functools.partial(_create, ATTENTION_BACKENDS[name])


def require_visible() -> None:
    """Load plugins as a server would, and raise unless this one is then usable."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if NAME not in ATTENTION_BACKENDS:
        raise RuntimeError(
            "it was not loaded: pip-install it, and allow it in SGLANG_PLUGINS if set"
        )
    versions.require_supported()
    versions.require_seams()


def is_selected(runner: Any) -> bool:
    return getattr(runner.server_args, SELECTED, False)


def _resolve(resolve: Callable[[Any], None], server_args: Any) -> None:
    """Give stock its own name for the backend, and refuse what the plugin cannot serve."""
    flags = {flag: getattr(server_args, flag, None) for flag in (*_TARGET_FLAGS, _DRAFT_FLAG)}
    if NAME not in flags.values():
        return resolve(server_args)
    versions.require_supported()
    Settings.from_env()
    for flag in _TARGET_FLAGS:
        if flags[flag] not in (None, NAME, "dsa", "nsa", "dsv4"):
            raise ValueError(
                f"{NAME} serves prefill and decode together, and cannot be combined with "
                f"--{flag.replace('_', '-')} {flags[flag]}"
            )
        setattr(server_args, flag, "dsa" if flag == "attention_backend" else None)
    if flags[_DRAFT_FLAG] == NAME:
        setattr(server_args, _DRAFT_FLAG, None)
    setattr(server_args, SELECTED, True)
    resolve(server_args)

    from sglang.srt.arg_groups.overrides import resolved_view
    from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

    config = versions.hf_config(server_args)
    if is_deepseek_v4(config):
        versions.require_v4_draft_depth(resolved_view(server_args).speculative_num_draft_tokens)
    elif not is_deepseek_dsa(config):
        raise ValueError(
            f"{NAME} needs a model with DeepSeek sparse attention (DeepSeek-V3.2, GLM-5 or "
            f"DeepSeek-V4), but {server_args.model_path} is {config.architectures} without it"
        )


def _create(create_stock: Callable[[Any], Any], runner: Any) -> Any:
    """Build stock's backend; take it over if selected, or audit it if the verifier is on."""
    if not is_selected(runner) and not verify_every():
        return create_stock(runner)
    from nsa_plugin.serving.runtime import runtime

    return runtime().serve(create_stock(runner), runner)


def _refuse_unresolved(runner: Any) -> NoReturn:
    versions.require_supported()
    raise RuntimeError(
        f"{NAME} was loaded after ServerArgs had been resolved. Pass the arguments to "
        "sglang.Engine directly, or call nsa_plugin.serving.register() before building ServerArgs."
    )

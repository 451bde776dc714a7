"""The hooks that every SGLang process gets. They import nothing more until a backend is built."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

from nsa_plugin.serving.adapter import Adapter
from nsa_plugin.serving.compat import flags, release
from nsa_plugin.serving.families import FAMILIES
from nsa_plugin.serving.hooks import around
from nsa_plugin.serving.protocols import ModelRunner
from nsa_plugin.serving.selection import NAME, is_selected, resolve_flags
from nsa_plugin.settings import verify_every


@functools.cache
def install() -> None:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices([NAME])
    ATTENTION_BACKENDS[NAME] = _refuse_unresolved
    # Our name must become stock's before SGLang derives anything from it.
    around(flags.resolver(), resolve_flags)
    for family in FAMILIES:
        for name in ATTENTION_BACKENDS.keys() & family.backend_names:
            ATTENTION_BACKENDS[name] = functools.partial(_create, family, ATTENTION_BACKENDS[name])


def require_visible() -> None:
    """Load plugins as a server would, and raise unless every feature of this one could run."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if NAME not in ATTENTION_BACKENDS:
        raise RuntimeError(
            "it was not loaded: pip-install it, and allow it in SGLANG_PLUGINS if set"
        )
    release.require_supported()
    from nsa_plugin.serving.runtime import FEATURES

    for feature in FEATURES:
        feature.require(NAME)


def _create(
    family: type[Adapter], create_stock: Callable[[ModelRunner], object], runner: ModelRunner
) -> object:
    """Build stock's backend; take it over if selected, or audit it if the verifier is on."""
    if not is_selected(runner) and not verify_every():
        return create_stock(runner)
    from nsa_plugin.serving.runtime import runtime

    return runtime().serve(family, create_stock(runner), runner)


def _refuse_unresolved(runner: ModelRunner) -> NoReturn:
    release.require_supported()
    raise RuntimeError(
        f"{NAME} was loaded after ServerArgs had been resolved. Pass the arguments to "
        "sglang.Engine directly, or call nsa_plugin.serving.register() before building ServerArgs."
    )

"""The hooks that every SGLang process gets. They import nothing more until the plugin is chosen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

from nsa_plugin.serving.families import FAMILIES
from nsa_plugin.serving.family import Adapter
from nsa_plugin.serving.flags import NAME, SELECTED, is_selected, resolve_flags
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.protocols import ModelRunner
from nsa_plugin.serving.stock.seam import writes
from nsa_plugin.settings import SELECT, is_selected_by_variable, verify_every

_CHOICES = writes(
    "sglang.srt.server_args.ATTENTION_BACKEND_CHOICES", "It makes the flag accept our name."
)
_REGISTRY = writes(
    "sglang.srt.layers.attention.attention_registry.ATTENTION_BACKENDS",
    "Each backend that stock builds is handed to its family's adapter.",
)


@functools.cache
def install_flags() -> None:
    """This may run while SGLang is still being imported, so it touches only `server_args`."""
    changes.extend(_CHOICES, [NAME])
    changes.wrap(flags.RESOLVER, resolve_flags)


@functools.cache
def install() -> None:
    install_flags()
    changes.add_entry(_REGISTRY, NAME, _refuse_unresolved)
    for family in FAMILIES:
        for name in _REGISTRY.get().keys() & family.backend_names:
            changes.wrap_entry(_REGISTRY, name, functools.partial(_create, family))


def require_visible() -> None:
    """Load plugins as a server would, and raise unless every feature of this one could run."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if NAME not in _REGISTRY.get():
        raise RuntimeError(
            "it was not loaded: pip-install it, and allow it in SGLANG_PLUGINS if set"
        )
    release.require_supported()
    from nsa_plugin.serving.runtime import all_features

    for feature in all_features():
        feature.require(NAME)


def _create(
    family: type[Adapter], create_stock: Callable[[ModelRunner], object], runner: ModelRunner
) -> object:
    """Build stock's backend; take it over if selected, or audit it if the verifier is on."""
    if is_selected_by_variable() and SELECTED.of(runner.server_args) is None:
        raise RuntimeError(
            f"{SELECT} is set here, but had no effect where ServerArgs was resolved. Set it "
            "before that process imports SGLang. If SGLANG_PLATFORM is set, unset it."
        )
    if not is_selected(runner) and not verify_every():
        return create_stock(runner)
    from nsa_plugin.serving.pipeline import leave_room_for_receives
    from nsa_plugin.serving.runtime import runtime

    leave_room_for_receives(runner.server_args)
    return runtime().serve(family, create_stock(runner), runner)


def _refuse_unresolved(runner: ModelRunner) -> NoReturn:
    release.require_supported()
    raise RuntimeError(
        f"{NAME} was loaded after ServerArgs had been resolved. Set {SELECT}=1 for the process "
        "that builds ServerArgs, or call nsa_plugin.serving.register() there first."
    )

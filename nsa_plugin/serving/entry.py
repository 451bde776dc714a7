"""The hooks that every SGLang process gets. They import little more until the plugin is chosen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

from nsa_plugin.serving.families import FACTORIES
from nsa_plugin.serving.flags import NAME, SELECTED, resolve_flags
from nsa_plugin.serving.graphs import memory
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.factories import REGISTRY
from nsa_plugin.serving.stock.protocols import ModelRunner
from nsa_plugin.serving.stock.seam import writes
from nsa_plugin.settings import SELECT, is_selected_by_variable, verify_every

_CHOICES = writes(
    "sglang.srt.server_args.ATTENTION_BACKEND_CHOICES", "It makes the flag accept our name."
)


@functools.cache
def install_flags() -> None:
    """This may run while SGLang is still being imported, so it touches only `server_args`."""
    changes.extend(_CHOICES, [NAME])
    changes.wrap(flags.RESOLVER, resolve_flags)


@functools.cache
def install() -> None:
    install_flags()
    if REGISTRY.misfit():  # resolving our flag then says so
        return
    changes.add_entry(REGISTRY, NAME, _refuse_unresolved)
    memory.install()
    for factory in FACTORIES:
        factory.hook(serve)


def serve(build: Callable[[], object], runner: ModelRunner, role: str) -> None:
    """Have stock build a backend. Take it over if selected, or audit it if the verifier is on."""
    is_selected = SELECTED.of(runner.server_args)
    if is_selected_by_variable() and is_selected is None:
        raise RuntimeError(
            f"{SELECT} is set here, but had no effect where ServerArgs was resolved. Set it "
            "before that process imports SGLang. If SGLANG_PLATFORM is set, unset it."
        )
    if not (is_selected or verify_every()):
        build()
        return
    from nsa_plugin.serving import runtime

    runtime.serve(build, runner, role, bool(is_selected))


def _refuse_unresolved(runner: ModelRunner) -> NoReturn:
    release.require_supported()
    raise RuntimeError(
        f"{NAME} was loaded after ServerArgs had been resolved. Set {SELECT}=1 for the process "
        "that builds ServerArgs, or call nsa_plugin.serving.register() there first."
    )

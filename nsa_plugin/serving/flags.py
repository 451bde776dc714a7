"""Recognise `nsa_plugin` in the server's flags, and carry that choice to the workers.

SGLang decides many things by its own backends' names, most of them silently. So our name is taken
out before the flags are resolved, SGLang chooses its usual backend for the model, and the choice
travels to the workers as an attribute. `NSA_PLUGIN_SELECT` makes the same choice without the flag.
"""

from __future__ import annotations

import multiprocessing
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nsa_plugin import settings as variables
from nsa_plugin.serving.families import BACKEND_NAMES, FOUNDATION, families, family_of
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.factories import REGISTRY
from nsa_plugin.serving.stock.protocols import ServerArgs
from nsa_plugin.serving.stock.seam import first_misfit, writes
from nsa_plugin.settings import SELECT, Settings, is_selected_by_variable

if TYPE_CHECKING:
    from nsa_plugin.serving.family import Family
    from nsa_plugin.serving.launch import Launch

NAME = "nsa_plugin"
SELECTED: changes.Mark[bool] = changes.Mark("_nsa_plugin_selected")
"""It is false where the choice was left to stock, and absent if nothing asked for us."""
_TARGET_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT_FLAG = "speculative_draft_attention_backend"
_FLAG_SEAMS = {
    flag: writes(f"{flags.MODULE}.ServerArgs.{flag}", "Our name is taken out, for stock to choose.")
    for flag in (*_TARGET_FLAGS, _DRAFT_FLAG)
}
_selected_models: set[str] = set()
Resolve = Callable[[ServerArgs], None]


def resolve_flags(resolve: Resolve, server_args: ServerArgs) -> None:
    """Let stock resolve the flags as its own, and refuse what the plugin cannot serve."""
    given = {flag: getattr(server_args, flag, None) for flag in _FLAG_SEAMS}
    is_named, is_new = NAME in given.values(), flags.needs_resolving(server_args)
    if is_new and multiprocessing.parent_process() is None:
        for warning in variables.misspelt():
            warn_once(warning)
    if not is_named and not (is_new and is_selected_by_variable()):
        if not SELECTED.of(server_args):
            _warn_if_meant_for_us(server_args, is_new)
        return resolve(server_args)

    release.require_supported()
    settings = Settings.from_env()
    for flag, name in given.items():
        if name == NAME or (is_named and flag in _TARGET_FLAGS and name in BACKEND_NAMES):
            changes.write(server_args, _FLAG_SEAMS[flag], None)
    if misfit := first_misfit((REGISTRY, *FOUNDATION)):
        return _leave_everything(resolve, server_args, settings, misfit)
    _resolve_as_ours(resolve, server_args, settings, given)


def _resolve_as_ours(
    resolve: Resolve, server_args: ServerArgs, settings: Settings, given: Mapping[str, str | None]
) -> None:
    from nsa_plugin.serving.feature import NotReproducibleError
    from nsa_plugin.serving.graphs.default import GraphPlanner
    from nsa_plugin.serving.launch import Launch

    graphs = GraphPlanner(server_args, settings, family_of)
    with flags.deterministic_backends(BACKEND_NAMES), graphs.while_resolving():
        resolve(server_args)
    launch, is_named = Launch.of_flags(server_args, settings), NAME in given.values()
    family = family_of(launch.model_config)
    SELECTED.put(server_args, family is not None)
    if family is None:
        return _leave_other_model(server_args, launch, is_named)
    _refuse_other_backends(family, given, NAME if is_named else f"{NAME}, which {SELECT} selects,")
    _selected_models.add(server_args.model_path)
    if not family.runs_under(launch.flags.attention_backend):
        warn_once(
            f"nothing is active: SGLang chose the attention backend "
            f"{launch.flags.attention_backend} for {', '.join(launch.config.architectures)}"
        )
    if settings.verify_every:
        from nsa_plugin.serving.verifier.graphs import require_verifier

        require_verifier()
    try:
        family.check(launch)
    except NotReproducibleError as refusal:
        if is_named or not family.stock_is_deterministic:
            raise
        return _leave_determinism(server_args, refusal)
    graphs.finish(family, launch)


def _refuse_other_backends(family: Family, given: Mapping[str, str | None], plugin: str) -> None:
    for flag in _TARGET_FLAGS:
        name = None if given[flag] in (NAME, *BACKEND_NAMES) else given[flag]
        if reason := family.other_backend(f"--{flag.replace('_', '-')}", name):
            raise ValueError(f"{plugin} {reason}. Give {NAME} there instead")


def _leave_everything(
    resolve: Resolve, server_args: ServerArgs, settings: Settings, misfit: str
) -> None:
    """Without us, SGLang itself refuses deterministic inference for these models."""
    if settings.demanded or settings.verify_every:
        asked_by = "NSA_PLUGIN_FAST" if settings.demanded else "NSA_PLUGIN_VERIFY"
        raise RuntimeError(f"{asked_by} needs {NAME}, which cannot run: {misfit}")
    warn_once(f"nothing is active, and everything is left to stock: {misfit}")
    SELECTED.put(server_args, False)
    resolve(server_args)


def _leave_determinism(server_args: ServerArgs, refusal: ValueError) -> None:
    """The variable reaches all of a job's servers, so it stops none that SGLang serves as asked."""
    SELECTED.put(server_args, False)
    warn_once(
        f"nothing is active: {refusal}. SGLang's own deterministic inference runs instead, and "
        "its prefill may differ from its decode"
    )


def _leave_other_model(server_args: ServerArgs, launch: Launch, is_named: bool) -> None:
    """The variable reaches all of a job's servers, such as that of a reward model."""
    reason = (
        f"does not serve {server_args.model_path}, which is {launch.config.architectures}. It "
        f"serves these models with sparse attention: {'; '.join(f.models for f in families())}"
    )
    if is_named:
        raise ValueError(f"{NAME} {reason}")
    warn_once(f"nothing is active: {NAME}, which {SELECT} selects, {reason}")


def _warn_if_meant_for_us(server_args: ServerArgs, is_new: bool) -> None:
    """These flags do not select the plugin. Say so if the operator seems to expect that they do."""
    backend = server_args.attention_backend
    if server_args.model_path in _selected_models and backend in (None, *BACKEND_NAMES):
        warn_once(
            f"these ServerArgs select stock's backend, but earlier ones for this model selected "
            f'{NAME}. A copy loses that choice: to keep it, pass attention_backend="{NAME}" again'
        )
    if not is_new or _selected_models or multiprocessing.parent_process() is not None:
        return
    if re.search(f"attention-backend[ =]{NAME}", " ".join(sys.argv)):
        # Of two equal flags SGLang keeps the later, and many launch lines already name its backend.
        warn_once(
            f"nothing is active: the command line names {NAME}, but the attention backend is "
            f"{backend}. If the line gives that flag twice, remove the other"
        )
    elif idle := variables.needing_the_plugin():
        warn_once(f"{', '.join(idle)} has no effect without --attention-backend {NAME}")

"""Recognise `nsa_plugin` in the server's flags, and carry that choice to the workers.

SGLang decides many things by the name "dsa", most of them silently. So the name is rewritten to
that before the flags are resolved, and the choice travels to the workers as an attribute.
`NSA_PLUGIN_SELECT` makes the same choice for flags that name stock's backend, or none.
"""

from __future__ import annotations

import multiprocessing
import re
import sys
from collections.abc import Callable, Mapping

from nsa_plugin.serving.families import FAMILIES
from nsa_plugin.serving.family import Adapter
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.protocols import ModelRunner, ServerArgs
from nsa_plugin.serving.stock.seam import writes
from nsa_plugin.settings import SELECT, Settings, is_selected_by_variable

NAME = "nsa_plugin"
SELECTED: changes.Mark[bool] = changes.Mark("_nsa_plugin_selected")
"""It is false for a model that the variable left to stock, and absent if nothing asked for us."""
_TARGET_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT_FLAG = "speculative_draft_attention_backend"
_FLAG_SEAMS = {
    flag: writes(f"{flags.MODULE}.ServerArgs.{flag}", "Our name is replaced by stock's.")
    for flag in (*_TARGET_FLAGS, _DRAFT_FLAG)
}
_MEMORY_FLAGS = (
    "cuda_graph_config",
    "cuda_graph_bs_prefill",
    "cuda_graph_max_bs_prefill",
    "mem_fraction_static",
)
"""With any of these, the operator has chosen the prefill graphs, or the room that they have."""
_STOCK_NAMES = {name for family in FAMILIES for name in family.backend_names}
_selected_models: set[str] = set()


def is_selected(runner: ModelRunner) -> bool:
    return bool(SELECTED.of(runner.server_args))


def resolve_flags(resolve: Callable[[ServerArgs], None], server_args: ServerArgs) -> None:
    """Give stock its own name for the backend, and refuse what the plugin cannot serve."""
    given = {flag: getattr(server_args, flag, None) for flag in (*_TARGET_FLAGS, _DRAFT_FLAG)}
    is_named = NAME in given.values()
    if not is_named and not (is_selected_by_variable() and flags.needs_resolving(server_args)):
        _warn_if_copied(server_args)
        _warn_if_overruled(server_args)
        return resolve(server_args)
    release.require_supported()
    settings = Settings.from_env()
    if is_named:
        _refuse_other_backends(given, NAME)
        _name_stocks_backend(server_args)
    is_memory_tuned = any(getattr(server_args, flag) is not None for flag in _MEMORY_FLAGS)
    with flags.deterministic_backends(_STOCK_NAMES):  # each family then answers for itself
        resolve(server_args)
    config = flags.hf_config(server_args)
    family = next((family for family in FAMILIES if family.recognises(config)), None)
    SELECTED.put(server_args, family is not None)
    if family is None:
        return _leave_other_model(server_args, is_named)
    _refuse_other_backends(given, f"{NAME}, which {SELECT} selects,")
    _selected_models.add(server_args.model_path)
    _check_flags(server_args, family, settings)
    if not is_memory_tuned:
        family.add_graphs(flags.resolved(server_args), flags.hf_config(server_args), settings)


def _refuse_other_backends(given: Mapping[str, str | None], plugin: str) -> None:
    for flag in _TARGET_FLAGS:
        if given[flag] not in (None, NAME, *_STOCK_NAMES):
            raise ValueError(
                f"{plugin} serves prefill and decode together, and cannot be combined with "
                f"--{flag.replace('_', '-')} {given[flag]}. Give {NAME} there instead"
            )


def _name_stocks_backend(server_args: ServerArgs) -> None:
    for flag in _TARGET_FLAGS:
        name = "dsa" if flag == "attention_backend" else None
        changes.write(server_args, _FLAG_SEAMS[flag], name)
    if getattr(server_args, _DRAFT_FLAG) == NAME:
        changes.write(server_args, _FLAG_SEAMS[_DRAFT_FLAG], None)


def _leave_other_model(server_args: ServerArgs, is_named: bool) -> None:
    """The variable reaches all of a job's servers, such as that of a reward model."""
    models = "; ".join(family.models for family in FAMILIES)
    reason = (
        f"needs a model with DeepSeek sparse attention ({models}), but "
        f"{server_args.model_path} is {flags.hf_config(server_args).architectures} without it"
    )
    if is_named:
        raise ValueError(f"{NAME} {reason}")
    warn_once(f"nothing is active: {SELECT} {reason}")


def _warn_if_copied(server_args: ServerArgs) -> None:
    """A copy of resolved arguments has stock's name for the backend, and has lost our mark."""
    looks_copied = (
        server_args.model_path in _selected_models and server_args.attention_backend in _STOCK_NAMES
    )
    if looks_copied and not SELECTED.of(server_args):
        warn_once(
            f"these ServerArgs select stock's {server_args.attention_backend}, but earlier ones "
            f"for this model selected {NAME}. A copy loses that choice: to keep it, pass "
            f'attention_backend="{NAME}" again'
        )


def _warn_if_overruled(server_args: ServerArgs) -> None:
    """Of two equal flags SGLang keeps the later, and many launch lines already name its backend."""
    is_first_resolution = not _selected_models and multiprocessing.parent_process() is None
    if is_first_resolution and re.search(f"attention-backend[ =]{NAME}", " ".join(sys.argv)):
        warn_once(
            f"nothing is active: the command line names {NAME}, but the attention backend is "
            f"{server_args.attention_backend}. If the line gives that flag twice, remove the other"
        )


def _check_flags(server_args: ServerArgs, family: type[Adapter], settings: Settings) -> None:
    config, resolved = flags.hf_config(server_args), flags.resolved(server_args)
    if resolved.attention_backend not in _STOCK_NAMES:
        warn_once(
            f"nothing is active: SGLang's overrides for {config.architectures} replaced the "
            f"attention backend with {resolved.attention_backend}"
        )
    family.check_flags(resolved, config, settings)
    _require_neutral_seams(settings)


def _require_neutral_seams(settings: Settings) -> None:
    if settings.verify_every:
        from nsa_plugin.serving.verifier.graphs import VERIFIER

        VERIFIER.require("NSA_PLUGIN_VERIFY")
    if settings.fused_softmax:
        from nsa_plugin.serving.softmax import FUSED_SOFTMAX

        FUSED_SOFTMAX.require("NSA_PLUGIN_FUSED_SOFTMAX")

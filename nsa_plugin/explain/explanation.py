"""Resolve a launch line as a server would, and gather what follows from it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import logging.handlers
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.server_args import ServerArgs

import nsa_plugin
from nsa_plugin.bench.models import load_config
from nsa_plugin.cli.pasted_line import PastedLine
from nsa_plugin.explain import gains, line, machine
from nsa_plugin.explain.cards import DEFAULT_CARD
from nsa_plugin.explain.forecast import Forecast, conflict_with_draft, forecast
from nsa_plugin.serving import fit
from nsa_plugin.serving.families import family_of
from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.graphs.plan import PLAN
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.log import logger, warn_once
from nsa_plugin.serving.status import main_reason
from nsa_plugin.serving.stock import flags, release
from nsa_plugin.serving.stock.seam import first_misfit
from nsa_plugin.settings import Settings

_NOTHING_IS_ACTIVE = "nothing is active"
"""The plugin's warning begins so, where it resolves the flags and then stands aside."""


@dataclass(frozen=True)
class Refusal:
    by_plugin: bool
    """Otherwise SGLang refuses the line or the config."""
    reason: str


@dataclass(frozen=True)
class Graphs:
    """The prefill graphs that the plugin would like. A worker may thin them out to save memory."""

    sizes: list[int]
    reserved_bytes: int
    is_sized_by_operator: bool


@dataclass
class Explanation:
    model: str
    gpu: str
    is_gpu_assumed: bool
    sglang: str = str(release.SGLANG)
    notes: list[str] = field(default_factory=list)
    refusal: Refusal | None = None
    """Why the server would not start. All that follows is then empty."""
    family: str | None = None
    features: Forecast = field(default_factory=Forecast)
    why_off: str | None = None
    """What keeps the fast path off."""
    prefill_graphs: Graphs | None = None
    nearest: gains.Measured | None = None
    differences: list[str] = field(default_factory=list)
    """What the nearest measured deployment had, and this line has not."""
    why_no_gain: str | None = None
    """Why no published figure applies, though the fast path is on."""
    gains_little: bool = False
    """Whether the line runs in a way that costs it features from which the gains came."""


def explain(words: Sequence[str], model: str | None = None, gpu: str | None = None) -> Explanation:
    """`model` stands for the line's own, and `gpu` names a card to assume."""
    pasted = PastedLine.read(words)
    gpu = gpu or (None if torch.cuda.is_available() else DEFAULT_CARD)
    with (
        mock.patch.dict(os.environ, pasted.variables),  # resolving sets variables too
        tempfile.TemporaryDirectory() as scratch,
    ):
        fit.require_visible()
        given = line.parse(pasted.flags)
        if not (model := model or given.model_path):
            raise ValueError("the line names no model: give it --model-path, after the --")
        found = Explanation(model, gpu or torch.cuda.get_device_name(), gpu is not None)
        found.notes += pasted.notes
        algorithm = (given.speculative_algorithm or "").upper()
        line.make_local(given, model, Path(scratch), found.notes)
        _import_layers()
        with machine.assumed(gpu) if gpu else contextlib.nullcontext():
            _judge(given, algorithm, found)
    return found


@functools.cache
def _import_layers() -> None:
    fit.misfits()


def _judge(given: argparse.Namespace, algorithm: str, found: Explanation) -> None:
    """`algorithm` is the line's kind of draft, which `given` lacks if the draft is elsewhere."""
    asks_for_fp8_kv = given.kv_cache_dtype.startswith("fp8")
    try:
        with _warnings() as warnings:
            server_args = ServerArgs.from_cli_args(given)
            if hasattr(server_args, "resolve_once"):  # older releases resolve as they construct
                server_args.resolve_once()
        launch = _choose(server_args, algorithm, warnings, found)
    except Exception as error:  # SGLang refuses with errors of many kinds, assertions among them
        found.refusal = _refusal(error, given.model_path, found.model)
        return
    if launch is None or not found.features.fast:
        return
    if plan := PLAN.of(server_args):
        found.prefill_graphs = Graphs(
            plan.sizes, plan.added_bytes(plan.sizes), plan.is_sized_by_operator
        )
    setup = gains.Setup(
        load_config(given.model_path).get("model_type", ""),
        launch.model_config.hf_text_config.hidden_size,
        launch.flags.tp_size,
        launch.has_prefill_graphs,
        asks_for_fp8_kv,
    )
    _find_gain(launch, setup, found)


def _choose(
    server_args: ServerArgs, algorithm: str, warnings: list[str], found: Explanation
) -> Launch | None:
    """Return the launch, unless the plugin would leave the whole server to SGLang."""
    for warning in warnings:
        if warning.startswith(_NOTHING_IS_ACTIVE):
            found.why_off = warning.partition(": ")[2]
        else:
            found.notes.append(f"The server would warn: {warning}")
    if found.why_off or not SELECTED.of(server_args):
        return None
    launch = Launch.of_flags(server_args, Settings.from_env())
    if uneven := _uneven_heads(launch):
        found.refusal = Refusal(by_plugin=False, reason=uneven)
        return None
    family = family_of(launch.model_config)
    assert family is not None, "the flags have selected it"
    found.family, found.why_off = family.models, first_misfit(family.seams)
    if algorithm and not (found.why_off or launch.flags.speculative_algorithm):
        found.why_off = conflict_with_draft(family, launch, algorithm)
    if found.why_off:
        return None
    found.features = forecast(family, launch, server_args)
    if not found.features.fast:
        left = found.features.left_to_sglang.items()
        found.why_off = main_reason([Report.left(*each) for each in left])
    return launch


def _uneven_heads(launch: Launch) -> str | None:
    """SGLang finds this out only when it builds the layers."""
    ranks, heads = flags.attention_tp_size(launch.flags), launch.model_config.num_attention_heads
    if ranks and heads % ranks:
        return f"{ranks} ranks cannot share the model's {heads} attention heads evenly"
    return None


def _find_gain(launch: Launch, setup: gains.Setup, found: Explanation) -> None:
    nearest = gains.nearest(setup, gains.published())
    if nearest is None:
        found.why_no_gain = "No model of this type has been measured."
        return
    lost = [name for name in nearest.active if name in found.features.left_to_sglang]
    if launch.deterministic:
        found.why_no_gain = "Deterministic inference is slower than SGLang's default."
    elif flags.attention_dp_size(launch.flags) > 1:
        found.why_no_gain = "Data-parallel attention was not measured."
        if lost:
            found.gains_little = True
            found.why_no_gain += " It keeps out features from which the measured gains came."
    else:
        found.nearest, found.differences = nearest, [*nearest.differences(setup), *lost]


def _refusal(error: Exception, directory: str, model: str) -> Refusal:
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    is_ours = raised_in.is_relative_to(Path(nsa_plugin.__file__).parent)
    reason = str(error).replace(directory, model)
    return Refusal(is_ours, reason if is_ours else f"{type(error).__name__}: {reason}")


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Yield a list that holds the plugin's warnings once the block has ended."""
    messages: list[str] = []
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    warn_once.cache_clear()
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        yield messages
    messages += [record.getMessage().removeprefix("nsa_plugin: ") for record in handler.buffer]

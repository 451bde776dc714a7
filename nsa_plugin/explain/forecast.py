"""Run a worker's own choice of features on a model that has a config and no layers.

Whatever a feature reads of the layers, the caches or the backend raises `NotLoaded`. Its other
conditions are judged just as in the server.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, cast

import torch

from nsa_plugin.serving.choice import Chooser
from nsa_plugin.serving.family import Family
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, Feature, Obstacle
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.ranks.imitation import LocalCopies
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.protocols import ServerArgs


class NotLoaded(Exception):
    """It is no `AttributeError`, which a `getattr` with a default would take for an answer."""


class _Known:
    """As much of one of SGLang's objects as is known beforehand."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotLoaded(name)


@dataclass
class Forecast:
    fast: bool = False
    expected: list[str] = field(default_factory=list)
    """The features that nothing in the flags, the card or the config keeps from running."""
    undecided: list[str] = field(default_factory=list)
    """Nothing keeps these either, but only the loaded model shows whether they have work."""
    left_to_sglang: dict[str, str] = field(default_factory=dict)
    """Each of the others, with the reason."""


def forecast(family: Family, launch: Launch, server_args: ServerArgs) -> Forecast:
    """Raise what a worker would, if a feature that was asked for cannot run."""
    model, chooser = _unloaded(family, launch, server_args), _Forecaster(launch, family.conflicts)
    for kind in family.all_features():
        chooser.foresee(model, kind)
    found = Forecast()
    for kind, obstacle in model.obstacles.items():
        if obstacle:
            found.left_to_sglang[kind.name] = obstacle.reason
        else:
            found.fast |= bool(kind.switch)
            (found.undecided if kind in chooser.undecided else found.expected).append(kind.name)
    found.left_to_sglang |= {report.feature: report.reason for report in family.left_to_stock}
    return found


def conflict_with_draft(family: Family, launch: Launch, algorithm: str) -> str | None:
    """Say why a kind of draft would turn the fast path off. The launch has no draft."""

    class WithDraft:
        speculative_algorithm = "EAGLE" if algorithm == "NEXTN" else algorithm

        def __getattr__(self, name: str) -> object:
            return getattr(launch.flags, name)

    drafting = replace(launch, flags=cast(Any, WithDraft()))
    reasons = (conflict(drafting) for conflict in family.conflicts if not conflict(launch))
    return next(filter(None, reasons), None)


class _Forecaster(Chooser):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.undecided: set[type[Feature]] = set()

    def foresee(self, model: Model, kind: type[Feature]) -> None:
        try:
            self.choose(model, [kind])
        except NotLoaded:  # its constructor reads the layers
            if kind.applies_to(self._launch):
                model.obstacles[kind] = self.by_flags(kind)
                self.undecided.add(kind)
        if feature := model.get(kind):
            self._judge_graphs(feature)
        if not kind.is_foreseeable or self.undecided.intersection(kind.needs):
            self.undecided.add(kind)

    def _judge_graphs(self, feature: Feature) -> None:
        """Nothing has been captured, so a feature that works only inside graphs reports as idle."""
        try:
            reports = feature.reports()
        except Exception:
            return
        graphs, kind = self._launch.flags.cuda_graph_config, type(feature)
        if any(report.active for report in reports):
            return
        if any(report.reason == NO_DECODE_GRAPHS for report in reports):
            if graphs.decode.backend == "disabled":
                feature.model.obstacles[kind] = Obstacle("the line has no decode CUDA graphs")
        elif "disabled" in (graphs.prefill.backend, graphs.decode.backend):
            self.undecided.add(kind)

    def _applies(self, feature: Feature) -> bool:
        try:
            return feature.applies()
        except Exception:  # SGLang's own functions raise errors of many kinds outside a worker
            self.undecided.add(type(feature))
            return True

    def _ask(self, obstacle: Callable[[], str | None]) -> str | None:
        try:
            return obstacle()
        except Exception:
            return None

    def _warm_up(self, feature: Feature) -> None:
        """No kernel is compiled."""


def _unloaded(family: Family, launch: Launch, server_args: ServerArgs) -> Model:
    """It is built on no device, and then placed on the one that the flags name."""
    resolved = launch.flags
    runner: Any = _Known(server_args=server_args, model_config=launch.model_config)
    table = torch.empty(0, device="meta")
    backend = _Known(req_to_token=table, **family.model.foreseen_backend(launch))
    ranks = flags.attention_tp_size(resolved)
    model = family.model(launch, runner, backend, LocalCopies(ranks) if ranks > 1 else None, None)
    model.device = torch.device(resolved.device)
    return model

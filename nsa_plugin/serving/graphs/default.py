"""The feature that gives a server prefill graphs unasked, and its part in resolving the flags."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import torch

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.feature import Feature, M
from nsa_plugin.serving.graphs import memory
from nsa_plugin.serving.graphs.plan import MAX_SHARE, PLAN, GraphCost, GraphPlan
from nsa_plugin.serving.launch import (
    CONTEXT_PARALLELISM,
    DATA_PARALLEL_ATTENTION,
    Conflict,
    Launch,
    conflict,
)
from nsa_plugin.serving.stock import changes, graphs
from nsa_plugin.serving.stock.protocols import ModelConfig, ServerArgs
from nsa_plugin.serving.stock.seam import Seam, first_misfit
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.family import Family
    from nsa_plugin.serving.model import Model


class DefaultGraphs(Feature[M]):
    switch = "prefill"
    seams: ClassVar[tuple[Seam, ...]] = (*graphs.SEAMS, *memory.SEAMS)
    conflicts: ClassVar[tuple[Conflict, ...]] = (
        DATA_PARALLEL_ATTENTION,
        CONTEXT_PARALLELISM,
        conflict("pipeline parallelism", lambda launch: launch.flags.pp_size > 1),
        conflict(
            "an all-to-all backend sizes its buffers by the graphs",
            lambda launch: launch.flags.moe_a2a_backend not in (None, "none"),
        ),
        conflict(
            "the kernels are for Hopper GPUs",
            lambda launch: not is_hopper(torch.device(launch.flags.device)),
        ),
    )
    turns_graphs_on: ClassVar[bool]
    """Whether SGLang's default has none for the model. Otherwise the feature adds sizes."""

    @classmethod
    def sizes(cls, launch: Launch, stock_sizes: list[int]) -> list[int]:
        """Return the graphs that we would like, given the sizes that SGLang worked out."""
        return stock_sizes

    @classmethod
    def cost(cls, launch: Launch) -> GraphCost:
        raise NotImplementedError

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    @property
    def plan(self) -> GraphPlan | None:
        return PLAN.of(self.model.runner.server_args)

    def applies(self) -> bool:
        """Graphs that the operator or SGLang chose are not this feature's."""
        if self.plan is not None or not self.turns_graphs_on:
            return self.plan is not None
        return not self.model.launch.has_prefill_graphs

    def obstacle(self) -> str | None:
        if self.plan is None:
            return "the launch flags turn them off"
        if self.plan.sizes == self.plan.stock_sizes:
            return f"they would take over {MAX_SHARE:.0%} of the KV pool"
        return None

    def status(self) -> dict[str, object]:
        assert self.plan is not None
        names = ("sizes", "reserved_bytes", "kv_tokens")
        return {"prefill_graphs": {name: getattr(self.plan, name) for name in names}}


class GraphPlanner:
    """Decides from the feature's own declarations, while one server's flags are resolved.

    It lifts only SGLang's rules about the model, so each other reason of SGLang's still holds.
    """

    def __init__(
        self,
        server_args: ServerArgs,
        settings: Settings,
        family_of: Callable[[ModelConfig], Family | None],
    ) -> None:
        self._server_args, self._settings, self._family_of = server_args, settings, family_of
        self._has_lifted_rules = False

    @contextlib.contextmanager
    def while_resolving(self) -> Iterator[None]:
        if first_misfit((*graphs.SEAMS, *graphs.RULE_SEAMS)):
            yield
            return
        rules = graphs.RULES.get()
        with changes.replaced(graphs.RULES, lambda args: self._apply_rules(rules, args)):
            yield

    def finish(self, family: Family, launch: Launch) -> None:
        """Leave a plan for the workers, or else the graphs as SGLang would have them."""
        kind = _kind_in(family)
        if kind is None or (kind.turns_graphs_on and not self._has_lifted_rules):
            return
        resolved = graphs.in_flags(self._server_args)
        if resolved.backend != "breakable":
            return
        is_sized = graphs.is_sized_by_operator(self._server_args)
        listed = sorted(resolved.bs or ())
        stock_sizes = [] if kind.turns_graphs_on else listed
        sizes = kind.sizes(launch, listed) if listed and not is_sized else listed
        if sizes != stock_sizes and not family.chooser(launch).by_flags(kind):
            graphs.set_sizes(resolved, sizes)
            PLAN.put(self._server_args, GraphPlan(sizes, stock_sizes, kind.cost(launch), is_sized))
        elif kind.turns_graphs_on:
            graphs.set_sizes(resolved, [])

    def _apply_rules(self, rules: changes.Hook, server_args: ServerArgs) -> None:
        """The flags are only partly resolved by now, so `finish` judges them again."""
        launch = Launch.of_flags(server_args, self._settings)
        family = self._family_of(launch.model_config)
        kind = family and _kind_in(family)
        if family and kind and kind.turns_graphs_on:
            self._has_lifted_rules = not family.chooser(launch).by_flags(kind, check_seams=False)
        if self._has_lifted_rules:
            graphs.apply_other_rules(rules, server_args)
        else:
            rules(server_args)


def withdraw_unused_graphs(server_args: ServerArgs, target: Model | None) -> None:
    """Go back to SGLang's graphs, if the loaded model turns out not to get the feature."""
    plan = PLAN.of(server_args)
    features = target.features.values() if target else ()
    if plan and not any(isinstance(feature, DefaultGraphs) for feature in features):
        graphs.set_sizes(graphs.in_worker(), plan.stock_sizes)


def _kind_in(family: Family) -> type[DefaultGraphs] | None:
    return next((kind for kind in family.features if issubclass(kind, DefaultGraphs)), None)

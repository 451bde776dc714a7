"""Ranks that split rows must take the same routes, so they compare their settings at start-up."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.serving.ranks.group import Facts, Group
from nsa_plugin.serving.ranks.imitation import imitated_group
from nsa_plugin.serving.stock import release
from nsa_plugin.serving.stock.parallel import attention_coordinator

if TYPE_CHECKING:
    from nsa_plugin.serving.feature import Feature
    from nsa_plugin.serving.model import Model


def attention_group() -> Group | None:
    """Return the ranks that split a layer's heads, or None if this rank has them all."""
    coordinator = attention_coordinator()
    return imitated_group() if coordinator is None else _group_of(coordinator)


def splitting(model: Model) -> list[type[Feature]]:
    """Return the model's features that depend on other ranks."""
    return [kind for kind in model.features if kind.switch == "split"]


def abstain(topic: str) -> None:
    """Tell any rank that would split its rows that this one runs nothing of ours."""
    if group := attention_group():
        group.publish(topic, {"the backend": "stock's"})


def agree(model: Model, topic: str) -> str | None:
    """Give the model routes that all ranks share, or say how the ranks differ.

    If any two differ, then every rank finds one that differs from it. So either all split, or none.
    Their GPUs may differ: routes are made for the slowest.
    """
    group = model.group
    if group is None:
        return None
    facts = {
        "the backend": "ours",
        "NSA_PLUGIN_FAST": ",".join(sorted(model.launch.switches)),
        "NSA_PLUGIN_VERIFY": "on" if model.watcher else "off",
        **model.route_variables(),
        "the plugin's version": version("nsa-plugin"),
        "SGLang's version": str(release.SGLANG),
        "the list of active features": ", ".join(kind.name for kind in model.features),
        "the agreement on earlier models": "broken" if group.difference else "whole",
    }
    group.publish(topic, facts | {"gpu": model.gpu.name, "sms": str(model.gpu.sms)})
    if not splitting(model):
        return None
    if group.difference:  # a rank that left the target to stock may never report on a draft
        return group.difference
    others = group.facts_of_others(topic)
    group.difference = _difference(group.rank, facts, others)
    if group.difference:
        return group.difference
    gpus = [model.gpu, *(Gpu(theirs["gpu"], int(theirs["sms"])) for theirs in others.values())]
    group.connect(model.device)
    slowest = max(gpus, key=lambda gpu: (gpu.matrix_slowdown, gpu))
    model.ranks = Ranks(group.size, group.slowdown or 1, slowest)
    return None


def _difference(rank: int, facts: Facts, others: Mapping[int, Facts]) -> str | None:
    for other, theirs in others.items():
        for name, own in facts.items():
            if theirs.get(name) != own:
                return (
                    f"ranks that split rows must agree, but {name} is {own!r} on rank "
                    f"{rank} and {theirs.get(name)!r} on rank {other}"
                )
    return None


@functools.cache
def _group_of(coordinator: Any) -> Group:
    """The target and the draft then share one."""
    return Group(coordinator.device_group, coordinator.cpu_group)

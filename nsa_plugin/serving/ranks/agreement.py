"""Ranks that split rows must take the same routes, so they compare their settings at start-up."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version

from nsa_plugin.serving.feature import FastPath
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.stock.parallel import attention_group
from nsa_plugin.settings import Settings


def announce_default(model: str) -> None:
    """Tell any rank that would split its rows that this one runs no fast path."""
    if group := attention_group(0):
        group.agree(model, {"NSA_PLUGIN_FAST": ""}, depends_on_others=False)


def agree(fast: FastPath, settings: Settings, others: Mapping[str, str]) -> None:
    """Stop unless the ranks agree on what routes depend on, and connect them if they split.

    `others` has what only this family's routes depend on.
    """
    group, device = fast.model.group, fast.model.device
    if group is None:
        return
    gpu = Gpu.of(device)
    facts = {
        "NSA_PLUGIN_FAST": ",".join(sorted(settings.fast)),
        "NSA_PLUGIN_VERIFY": "on" if settings.verify_every else "off",
        **others,
        "the GPU": f"{gpu.name} with {gpu.sms} SMs",
        "the plugin's version": version("nsa-plugin"),
        "SGLang's version": version("sglang"),
        "the list of active features": ", ".join(each.name for each in fast.active.values()),
    }
    splits = any(feature.part == "split" for feature in fast.active.values())
    group.agree("draft" if fast.model.is_draft else "target", facts, depends_on_others=splits)
    if splits:
        group.connect(device)

"""Prefill graphs for DeepSeek-V4.1, whose indexer and compressor stay stock's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import wraps, writes
from nsa_plugin.serving.v4.attention import WindowPrefill, has_rings
from nsa_plugin.serving.v4.costs import V41_GRAPH_SIZES
from nsa_plugin.serving.v4.graphs import PAUSE_SEAMS, PrefillGraphs, pause_obstacle
from nsa_plugin.serving.v4.model import V4Model, is_v41
from nsa_plugin.serving.v4.stock import BACKEND, MODULE

_COMPRESSING = wraps(
    f"{BACKEND}._low_ratio_compress_fused",
    "layer, x, req, pos, ...",
    "On Hopper it would fail in a padded prefill graph, with more slots than rows.",
    optional=True,
)
_SLOTS = tuple(
    writes(f"{MODULE}.DSV4AttnMetadata.{name}", "V4.1's compressor sees no padding.", optional=True)
    for name in ("raw_out_loc", "c1_out_loc", "c2_out_loc")
)


class AttentionInGraphs(FastFeature[V4Model]):
    """Stock's pause would copy our result, with its padded heads.

    Under bounded replay, the later layers run from graphs even in an eager prefill.
    """

    name, part, seams = "prefill graphs", "prefill", PAUSE_SEAMS

    def applies(self) -> bool:
        return is_v41(self.model.config) and not self.model.is_draft

    def obstacle(self) -> str | None:
        if has_rings(self.model.backend.token_to_kv_pool):
            return "under encoder replay, stock's pause also saves each request's window"
        is_ours = self.fast.get(WindowPrefill)
        return pause_obstacle(self.model) if is_ours else "prefill attention is stock's"

    def install(self) -> None:
        self.graphs = PrefillGraphs(self.model.runner)

    def reports(self) -> list[Report]:
        if _has_graphs(self.model):
            return [self.graphs.report()]
        advice = (
            "they are off, so short prompts wait for the host. With 6 GiB to spare, pass "
            "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill "
        )
        return [Report.left(self.name, advice + " ".join(map(str, V41_GRAPH_SIZES)))]


class PaddingInGraphs(FastFeature[V4Model]):
    """Stock's compressor crashes on a batch that is smaller than its graph, whoever attends."""

    name, part, seams = "padding in prefill graphs", "prefill", (_COMPRESSING, *_SLOTS)

    def applies(self) -> bool:
        model = self.model
        is_graphed = is_v41(model.config) and not model.is_draft and _has_graphs(model)
        return is_graphed and _COMPRESSING.exists()

    def install(self) -> None:
        changes.wrap(_COMPRESSING, _compress_live_rows)


def _has_graphs(model: V4Model) -> bool:
    return model.flags.cuda_graph_config.prefill.backend != "disabled"


def _compress_live_rows(
    compress: Callable[..., None],
    backend: Any,
    layer: object,
    x: torch.Tensor,
    req: torch.Tensor,
    pos: torch.Tensor,
    **options: object,
) -> None:
    """Stock's pause cuts the rows to the live ones, and leaves their slots at the graph's size."""
    tables = backend.forward_metadata.core_attn_metadata
    with contextlib.ExitStack() as stack:
        for seam in _SLOTS:
            slots = getattr(tables, seam.name)
            if slots is not None and len(slots) > len(pos):
                stack.enter_context(changes.written(tables, seam, slots[: len(pos)]))
        compress(backend, layer, x, req, pos, **options)

"""The indexer's projections inside SGLang's breakable prefill graphs.

Stock breaks those graphs for the whole indexer, and the host then launches it in every replay. But
only scores and top-k depend on the requests' lengths. So we capture the rest, and break for those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.indexer import projections
from nsa_plugin.serving.dsa.indexer.topk import PREFILL_SELECTION
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import DATA_PARALLEL_ATTENTION, LORA
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.seam import calls, fields, reads, wraps

_BREAK = wraps(
    f"{stock.INDEXER_MODULE}.bcg_dsa_indexer_prefill_split",
    "...",
    "A prefill graph captures the indexer's projections, and breaks only for scores and top-k.",
)
_PLAIN_CALL = {"layer_id", "x", "q_lora", "positions", "topk_result"}
"""Newer releases may also pass a quantised input's pieces."""


class ProjectionsInGraphs(Feature[DsaModel]):
    name, switch = "the indexer's projections in prefill graphs", "indexer"
    seams = (
        _BREAK,
        PREFILL_SELECTION,
        projections.FUSED_QUERIES,
        stock.INDEXER_CLASS,
        *context.BREAK_SEAMS,
        *fields(stock.INDEXER, "index_topk", "It is the width of a selection."),
        calls(
            f"{stock.INDEXER}._should_skip_logits_computation",
            "forward_batch",
            "Requests within top-k need no scores.",
        ),
        reads(
            "sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph.pcg_dsa_indexer_prefill_split",
            "It is the body of stock's break, whose steps we follow.",
            mirrored=True,
        ),
    )
    conflicts = (DATA_PARALLEL_ATTENTION, LORA)
    _was_captured = False

    def obstacle(self) -> str | None:
        model = self.model
        if not (model.get(projections.FusedProjections) or projections.is_fused_by_stock(model)):
            return "the projections are not fused"
        return projections.key_store_obstacle(model)

    def install(self) -> None:
        self._graph_break = context.graph_break(_select)
        changes.wrap(_BREAK, _capture_projections)

    def reports(self) -> list[Report]:
        idle = None if self._was_captured else "no prefill graph was captured"
        return [Report.unless(self.name, idle)]

    def capture(self, call: dict[str, Any]) -> None:
        """Padding rows are prepared too. SGLang gives them position 0 and the reserved slot."""
        self._was_captured, layer_id = True, call["layer_id"]
        indexer = context.GRAPH_CONTEXT().dsa_indexers[layer_id]
        inputs = call["x"], call["q_lora"], call["positions"], context.replayed_batch()
        queries, weights = indexer._fused_q_prepare_and_store(
            *inputs, layer_id, None, enable_dual_stream=False
        )
        self._graph_break(indexer, layer_id, queries, weights, call["topk_result"])


def _capture_projections(stock_break: Callable[..., None], **call: Any) -> None:
    """Stock's break fills `topk_result`."""
    model = getattr(stock.current_backend(), "served_model", None)
    feature = model.get(ProjectionsInGraphs) if model else None
    given = {name for name, value in call.items() if value is not None}
    if feature is None or given != _PLAIN_CALL or not len(call["topk_result"]):
        return stock_break(**call)
    return feature.capture(call)


def _select(
    indexer: Any, layer_id: int, queries: torch.Tensor, weights: torch.Tensor, result: torch.Tensor
) -> None:
    batch = context.replayed_batch()
    metadata = context.ATTENTION_BACKEND().get_indexer_metadata(layer_id, batch)
    real = slice(len(metadata.get_seqlens_expanded()))
    if indexer._should_skip_logits_computation(batch):
        # No request passes top-k, so any scores select all of its tokens.
        scores = torch.zeros_like(result[real], dtype=torch.float32)
        result[real] = metadata.topk_transform(scores, indexer.index_topk)
    else:
        call_selection(
            indexer, batch, layer_id, queries[real], weights[real], metadata, result[real]
        )


def call_selection(
    indexer: Any,
    batch: object,
    layer_id: int,
    queries: torch.Tensor,
    weights: torch.Tensor,
    metadata: object,
    result: torch.Tensor,
) -> None:
    """Call the indexer's scores and top-k, in the way that this release takes."""
    has_flag = "enable_dual_stream" in PREFILL_SELECTION.parameter_names
    indexer._get_topk_ragged(
        **{"enable_dual_stream": False} if has_flag else {},
        forward_batch=batch,
        layer_id=layer_id,
        q_fp8=queries,
        weights=weights,
        metadata=metadata,
        topk_result=result,
    )

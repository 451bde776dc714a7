"""The indexer's front inside SGLang's breakable prefill graphs.

Stock pauses those graphs for the whole indexer, and the host then launches it in every replay. But
only scores and top-k depend on the requests' lengths. So we capture the rest, and pause for those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    get_tc_piecewise_forward_context,
)

from nsa_plugin.serving.dsa.indexer import front
from nsa_plugin.serving.dsa.indexer.prefill import PREFILL_SELECTION, call_selection
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, INDEXER_MODULE
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.seam import calls, reads, wraps

_PAUSE = wraps(
    f"{INDEXER_MODULE}.bcg_dsa_indexer_prefill_split",
    "...",
    "A prefill graph captures the indexer's front, and pauses only for scores and top-k.",
)
_FRONT: changes.Mark[GraphFront] = changes.Mark("nsa_plugin_graph_front")


class GraphFront(FastFeature[DsaModel]):
    name, part = "the indexer's front in prefill graphs", "indexer"
    seams = (
        _PAUSE,
        PREFILL_SELECTION,
        front.FUSED_FRONT,
        calls(
            f"{INDEXER}._should_skip_logits_computation",
            "forward_batch",
            "Requests within top-k need no scores.",
        ),
        reads(
            "sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph.pcg_dsa_indexer_prefill_split",
            "It is the body of stock's pause, whose steps we follow.",
            mirrored=True,
        ),
    )
    was_captured = False

    def obstacle(self) -> str | None:
        if not self.fast.get(front.IndexerFront) and not front.is_fused_by_stock(self.model):
            return "the front is not fused"
        if flags.has_dp_attention(self.model.flags):
            return "data-parallel ranks pad their batches"
        return front.key_store_obstacle(self.model)

    def install(self) -> None:
        changes.wrap(_PAUSE, _capture_front)
        for indexer in self.model.indexers:
            _FRONT.put(indexer, self)

    def reports(self) -> list[Report]:
        idle = None if self.was_captured else "no breakable one was captured"
        return [Report.unless(self.name, idle)]


def _capture_front(pause_for_all: Callable[..., None], **call: Any) -> None:
    """Stock's pause fills `topk_result`. Newer releases may also pass a quantised input's parts."""
    context = get_tc_piecewise_forward_context()
    layer_id, result = call["layer_id"], call["topk_result"]
    indexer = context.dsa_indexers[layer_id]
    feature = _FRONT.of(indexer)
    given = {name for name, value in call.items() if value is not None}
    is_plain = given == {"layer_id", "x", "q_lora", "positions", "topk_result"}
    if feature is None or not is_plain or not len(result):
        return pause_for_all(**call)
    feature.was_captured = True
    # Padding rows are prepared too. SGLang gives them position 0 and the reserved slot.
    queries, weights = indexer._fused_q_prepare_and_store(
        call["x"],
        call["q_lora"],
        call["positions"],
        context.forward_batch,
        layer_id,
        None,
        enable_dual_stream=False,
    )
    return _select(indexer, layer_id, queries, weights, result)


@eager_on_graph(True)
def _select(
    indexer: Any, layer_id: int, queries: torch.Tensor, weights: torch.Tensor, result: torch.Tensor
) -> None:
    """Runs in every replay, on the same tensors. They have rows for the graph's padding too."""
    batch = get_tc_piecewise_forward_context().forward_batch
    metadata = get_attn_backend().get_indexer_metadata(layer_id, batch)
    real = slice(len(metadata.get_seqlens_expanded()))
    if indexer._should_skip_logits_computation(batch):
        # No request passes top-k, so any scores select all of its tokens.
        scores = torch.zeros_like(result[real], dtype=torch.float32)
        result[real] = metadata.topk_transform(scores, indexer.index_topk)
    else:
        call_selection(
            indexer, batch, layer_id, queries[real], weights[real], metadata, result[real]
        )

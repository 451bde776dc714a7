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

_FRONT = "nsa_plugin_graph_front"


class GraphFront:
    """Serves one model's indexers, whose fronts are fused, by us or by stock."""

    def __init__(self, indexers: list[Any]) -> None:
        self.was_captured = False
        for indexer in indexers:
            setattr(indexer, _FRONT, self)


def capture_front(
    pause_for_all: Callable[..., None], *, layer_id: int, topk_result: torch.Tensor, **inputs: Any
) -> None:
    """Wraps stock's pause for the indexer, which fills `topk_result`."""
    context = get_tc_piecewise_forward_context()
    indexer = context.dsa_indexers[layer_id]
    front = getattr(indexer, _FRONT, None)
    if front is None or not len(topk_result):
        return pause_for_all(layer_id=layer_id, topk_result=topk_result, **inputs)
    front.was_captured = True
    # Padding rows are prepared too. SGLang gives them position 0 and the reserved slot.
    tokens = (inputs["x"], inputs["q_lora"], inputs["positions"])
    queries, weights = indexer._fused_q_prepare_and_store(
        *tokens, context.forward_batch, layer_id, None, enable_dual_stream=False
    )
    return _select(indexer, layer_id, queries, weights, topk_result)


@eager_on_graph(True)
def _select(indexer: Any, layer_id: int, *padded: torch.Tensor) -> None:
    """Runs in every replay, on the same tensors. The last is the result."""
    batch = get_tc_piecewise_forward_context().forward_batch
    queries, weights, result = (tensor[: batch.extend_num_tokens] for tensor in padded)
    metadata = get_attn_backend().get_indexer_metadata(layer_id, batch)
    if indexer._should_skip_logits_computation(batch):
        # No request passes top-k, so any scores select all of its tokens.
        scores = torch.zeros_like(result, dtype=torch.float32)
        result.copy_(metadata.topk_transform(scores, indexer.index_topk))
    else:
        indexer._get_topk_ragged(False, batch, layer_id, queries, weights, metadata, result)

"""The seams of V4.1's selection in any mode, and its projections, which stay stock's."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.serving.stock.seam import calls, fields, overrides, reads
from nsa_plugin.serving.v4.stock import ATTENTION_LAYER_CLASS, BACKEND, MODULE, POOL, V41_FORM

_INDEXER = "sglang.srt.layers.attention.dsv4.dsv41_sparse.DeepseekV41Indexer"
_CANDIDATES = "sglang.srt.layers.attention.dsv4.v41_indexer.dense_blocks.DenseBlocksBackend"
WARM_UP_ROWS = (1, 6, 64)
"""A request's rows in decode, in DSPARK's verify step, and in a prefill."""
SEAMS = (
    overrides(
        f"{BACKEND}._low_ratio_index_topk",
        "layer, x, q_lora, req, pos, forward_batch, rows_per_request, index_q",
        "We score V4.1's index keys, and select among them.",
        mirrored=True,
        **V41_FORM,
    ),
    *(
        reads(path, "It has stock's rule for candidates, which is ours.", mirrored=True, **V41_FORM)
        for path in (
            f"{_CANDIDATES}.publish_decode",
            f"{_CANDIDATES}.consume_decode",
            "sglang.kernels.ops.attention.dsv4.candidate_blocks.select_candidate_block_ids",
        )
    ),
    ATTENTION_LAYER_CLASS,
    *fields(
        _INDEXER,
        "n_heads, index_head_dim, is_candidate_source, uses_candidates, candidate_topk_blocks, "
        "candidate_block_size",
        "It says how a layer selects.",
        **V41_FORM,
    ),
    calls(f"{_INDEXER}.queries", "q_lora, freqs, positions", "It makes the queries.", **V41_FORM),
    calls(f"{_INDEXER}.head_weights_raw", "x", "It projects the heads' weights.", **V41_FORM),
    calls(f"{POOL}.get_index_k_with_scale_buffer", "layer_id", "It gives the keys.", **V41_FORM),
    calls(f"{POOL}.get_index_k_page_size", "compress_ratio", "It gives their pages.", **V41_FORM),
    calls(
        f"{MODULE}.DSV4AttnMetadata.sparse_page_indices",
        "compress_ratio",
        "Attention reads the selection there.",
        **V41_FORM,
    ),
)


def queries(layer: Any, q_lora: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return layer.indexer.queries(q_lora, layer.freqs_cis, positions)


def weights(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Stock also multiplies them by a positive constant, which changes no selection."""
    return layer.indexer.head_weights_raw(x)

"""Compile the kernels of every kind of batch at start-up, and see that they take the model."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.block_sparse.attention import block_sparse_attention, load_kernels
from nsa_plugin.serving.block_sparse.batch import Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel


def warm_up(model: BlockSparseModel) -> None:
    """Serve one token from a made-up page, as in decode and as in prefill."""
    layout, block_size, device = model.layout, model.rule.block_size, model.device
    is_fp8 = layout.kv_dtype != torch.bfloat16
    for fp8 in {is_fp8, is_fp8 and not model.attends_to_own_keys}:
        load_kernels(layout.heads // layout.kv_heads, layout.width, fp8, block_size, device)

    def zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, device=device).to(dtype)

    q = zeros(1, layout.heads, layout.width, dtype=torch.bfloat16)
    cache = zeros(layout.page_size, layout.kv_heads, layout.width, dtype=layout.kv_dtype)
    index_q = zeros(1, layout.index_heads, layout.index_width, dtype=layout.index_query_dtype)
    keys = zeros(layout.page_size, 1, layout.index_width, dtype=layout.index_key_dtype)
    bounds = torch.arange(2, dtype=torch.int32, device=device)
    pages, seq_lens = bounds[None, :1], bounds[1:]
    for cu_rows in (None, bounds):
        blocks = model.select(index_q, keys, Tables(pages, seq_lens, cu_rows))
        block_sparse_attention(
            *(q, cache, cache, blocks.expand(layout.kv_heads, -1, -1)),
            *(pages, cu_rows, seq_lens, 1.0),
            block_size=block_size,
            page_size=layout.page_size,
            invariant=model.deterministic,
        )

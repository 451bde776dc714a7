"""Compile the kernels of every kind of batch at start-up, by running them on a made-up cache."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.block_sparse.attention import block_sparse_attention
from nsa_plugin.serving.block_sparse.batch import Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel

_PREFILLS = ((1, 64), (48, 8192), (512, 512), (512, 8192), (4096, 8192))
"""The rows and the tokens of one request."""


def warm_up(model: BlockSparseModel) -> None:
    """Decode graphs compile their own kernels as they are captured."""
    layout, rule, device = model.layout, model.rule, model.device

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, device=device).to(dtype)

    def attend(cache: torch.Tensor, table: torch.Tensor, token_table: bool = False) -> None:
        block_sparse_attention(
            *(q, cache, cache, blocks, table, tables.cu_rows, tables.seq_lens, 1.0),
            block_size=rule.block_size,
            page_size=layout.page_size,
            token_table=token_table,
            gathered=blocks.new_empty(blocks.shape) if model.watcher else None,
        )

    cache = zeros(layout.page_size, layout.kv_heads, layout.width, dtype=layout.kv_dtype)
    keys = zeros(layout.page_size, 1, layout.index_width, dtype=layout.index_key_dtype)
    for rows, tokens in _PREFILLS:
        pages = zeros(1, max(1, tokens // layout.page_size))
        cu_rows = torch.tensor([0, rows], dtype=torch.int32, device=device)
        tables = Tables(pages, zeros(1) + tokens, cu_rows)
        q = zeros(rows, layout.heads, layout.width, dtype=torch.bfloat16)
        index_q = zeros(
            rows, layout.index_heads, layout.index_width, dtype=layout.index_query_dtype
        )
        if model.ranks_per_selection > 1:
            model.select(index_q, keys, tables._replace(positions=zeros(rows)))
        blocks = model.select(index_q, keys, tables).expand(layout.kv_heads, -1, -1)
        attend(cache, pages)
        if model.attends_to_own_keys:
            attend(cache.bfloat16(), zeros(1, tokens), token_table=True)

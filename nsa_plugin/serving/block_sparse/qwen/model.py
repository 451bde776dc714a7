"""One loaded Qwen3.8-Flash-Next or Qwen4, the target or the draft."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from nsa_plugin.kernels.block_sparse.selection import select_pooled_blocks
from nsa_plugin.kernels.block_sparse.selection_inputs import POOLED_HEADS
from nsa_plugin.serving.block_sparse.batch import Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel, Layout
from nsa_plugin.serving.block_sparse.qwen import stock
from nsa_plugin.verify.block_selection import Rule


class QwenModel(BlockSparseModel):
    @cached_property
    def indexers(self) -> list[Any]:
        return [each for each in self.modules if isinstance(each, stock.INDEXER_CLASS.get())]

    @cached_property
    def attending_layers(self) -> list[int]:
        return [indexer.layer_id for indexer in self.indexers]

    @cached_property
    def layout(self) -> Layout:
        pool, indexer = self.backend.token_to_kv_pool, self.indexers[0]
        k = self.backend.kv_layers.read(indexer.layer_id).key()
        _, kv_heads, width = k.shape
        return Layout(
            heads=self.launch.heads,
            kv_heads=kv_heads,
            width=width,
            kv_dtype=k.dtype,
            page_size=pool.page_size,
            index_heads=indexer.index_n_heads,
            index_width=indexer.index_head_dim,
            index_query_dtype=pool.qsa_compressed_dtype,
            index_key_dtype=pool.qsa_compressed_dtype,
        )

    @cached_property
    def rule(self) -> Rule:
        indexer = self.indexers[0]
        return Rule(indexer.compress_ratio, indexer.block_topk, is_pooled=True)

    @property
    def ranks_per_selection(self) -> int:
        """Every rank holds the whole indexer."""
        return self.group.size if self.group else 1

    @cached_property
    def attends_to_own_keys(self) -> bool:
        """Like stock, we spare such a batch the rounding of an FP8 cache."""
        return self.layout.kv_dtype != torch.bfloat16

    def select(self, q: torch.Tensor, keys: torch.Tensor, tables: Tables) -> torch.Tensor:
        return select_pooled_blocks(
            *(q, keys, tables.pages, tables.cu_rows, tables.seq_lens, self.rule.top_k),
            page_size=self.layout.page_size,
            block_size=self.rule.block_size,
            positions=tables.positions,
        )

    def unsupported(self) -> str | None:
        if self.backend._kv_shard_pool is not None:
            return "its KV cache is sharded across ranks"
        if not self.backend._fused_kv_pool_eligible:
            return "its KV cache is not a plain one of bf16 or fp8_e4m3"
        if self.layout.index_heads != POOLED_HEADS:
            return f"its indexer has {self.layout.index_heads} heads"
        return None

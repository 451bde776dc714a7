"""One loaded MiniMax-M3 or M3.1."""

from __future__ import annotations

from functools import cached_property

import torch

from nsa_plugin.kernels.block_sparse.selection import select_blocks
from nsa_plugin.kernels.block_sparse.selection_inputs import BLOCK_TOKENS
from nsa_plugin.serving.block_sparse.batch import Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel, Layout
from nsa_plugin.verify.block_selection import Rule


class MiniMaxModel(BlockSparseModel):
    @cached_property
    def attending_layers(self) -> list[int]:
        return list(self.backend.kv_pool.sparse_layer_id_mapping)

    @cached_property
    def layout(self) -> Layout:
        k, _, keys, _ = self.backend._get_layer_caches(self.attending_layers[0], True)
        _, kv_heads, width = k.shape
        return Layout(
            heads=self.launch.heads,
            kv_heads=kv_heads,
            width=width,
            kv_dtype=k.dtype,
            page_size=self.backend.page_size,
            index_heads=kv_heads,
            index_width=keys.shape[-1],
            index_query_dtype=torch.bfloat16,
            index_key_dtype=keys.dtype,
        )

    @cached_property
    def rule(self) -> Rule:
        backend = self.backend
        return Rule(
            backend.block_size_k,
            backend.topk_blocks,
            first_blocks=backend.init_blocks,
            last_blocks=backend.local_blocks,
        )

    @property
    def ranks_per_selection(self) -> int:
        """Where there are more ranks than heads, neighbours hold the same head."""
        return max(1, (self.group.size if self.group else 1) // self._all_index_heads)

    def select(self, q: torch.Tensor, keys: torch.Tensor, tables: Tables) -> torch.Tensor:
        return select_blocks(
            *(q, keys, tables.pages, tables.cu_rows, tables.seq_lens, self.rule.top_k),
            page_size=self.layout.page_size,
            first_blocks=self.rule.first_blocks,
            last_blocks=self.rule.last_blocks,
            positions=tables.positions,
        )

    def unsupported(self) -> str | None:
        backend = self.backend
        if not backend.disable_value_layer_ids.issuperset(self.attending_layers):
            return "its indexer also attends, to values of its own"
        if backend.score_type != "max":
            return f"it scores blocks by {backend.score_type}"
        if self._all_index_heads != self.launch.model_config.hf_text_config.num_key_value_heads:
            return "it does not have one index head for each KV head"
        if backend.block_size_k != BLOCK_TOKENS or not backend.local_blocks:
            return f"its blocks are not of {BLOCK_TOKENS} tokens, or a row need not take its own"
        if backend.fp8_attn_gemm:
            return "its queries are quantised to FP8"
        if backend.indexer_cp is not None:
            return "SGLANG_MINIMAX_M3_INDEXER_CP asks for SGLang's selection"
        return None

    @cached_property
    def _all_index_heads(self) -> int:
        config = self.launch.model_config.hf_text_config
        return config.sparse_attention_config["sparse_num_index_heads"]

"""Qwen's indexer. Stock projects, pools and stores as ever, and we select."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.serving.block_sparse.qwen import stock
from nsa_plugin.serving.block_sparse.qwen.backend import PluginQwenBackend
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.protocols import ForwardBatch

_Stock: Any = stock.INDEXER_CLASS.get()


class PluginQwenIndexer(_Stock):
    def _forward_impl(
        self,
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        indexer_metadata: Any,
        cp_global_rope_positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return [rows, n] block numbers for our attention, or for stock's what stock returns."""
        backend = context.ATTENTION_BACKEND().resolve(forward_batch.forward_mode)
        batch = backend.batches.current if isinstance(backend, PluginQwenBackend) else None
        if batch is None or batch.feature is None:
            arguments = (hidden_states, positions, forward_batch, indexer_metadata)
            return super()._forward_impl(*arguments, cp_global_rope_positions)
        if hidden_states.shape[0] > batch.rows:
            hidden_states, positions = hidden_states[: batch.rows], positions[..., : batch.rows]
        pool, ring_slots = indexer_metadata.token_to_kv_pool, indexer_metadata.pending_ring_slots
        q, new_keys, is_in_ring = self.project_qk(hidden_states, positions, pool, ring_slots)
        self.update_key_state_and_compress(
            new_keys, None, positions, indexer_metadata, ring_slots, is_in_ring
        )
        keys = pool.get_qsa_compressed_k_buffer(self.layer_id)
        return batch.feature.select(batch, self.layer_id, q, keys)[0]

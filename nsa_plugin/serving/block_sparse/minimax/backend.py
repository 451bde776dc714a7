"""Our backend for MiniMax-M3's sparse layers: stock's, with the methods that we touch replaced."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.block_sparse.batch import Requests
from nsa_plugin.serving.block_sparse.batches import Batches
from nsa_plugin.serving.block_sparse.minimax import stock
from nsa_plugin.serving.block_sparse.minimax.model import MiniMaxModel
from nsa_plugin.serving.block_sparse.sparse import Kv
from nsa_plugin.serving.block_sparse.stock import output_place
from nsa_plugin.serving.stock.batches import decode_mode
from nsa_plugin.serving.stock.protocols import ForwardBatch

_Stock: Any = stock.BACKEND_CLASS.get()


class PluginMiniMaxBackend(_Stock):
    def setup(self, model: MiniMaxModel) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self.batches = Batches(model, self._requests)

    # A batch that we serve needs none of stock's metadata.

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        if self.batches.begin(forward_batch).feature is None:
            super().init_forward_metadata_out_graph(forward_batch)
            super().init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        if self.batches.enter_graph(forward_batch, in_capture).feature is None:
            super().init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        if self.batches.current.feature is None:
            super().init_forward_metadata_in_graph(forward_batch)
        self.batches.build_in_graph(forward_batch)

    def _requests(self, forward_batch: ForwardBatch) -> Requests:
        """A verify batch's lengths leave out its drafts, which form a chain."""
        size = forward_batch.batch_size
        pool_rows, lengths = forward_batch.req_pool_indices[:size], forward_batch.seq_lens[:size]
        if decode_mode(forward_batch) is not Mode.TARGET_VERIFY:
            return Requests(pool_rows, lengths)
        drafts = self.speculative_num_draft_tokens
        return Requests(pool_rows, lengths, rows_each=drafts, uncounted=drafts)

    def forward_extend(self, *args: Any, **kwargs: Any) -> Any:
        return self._served(*args, **kwargs) or super().forward_extend(*args, **kwargs)

    def forward_decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._served(*args, **kwargs) or super().forward_decode(*args, **kwargs)

    def _served(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        *,
        idx_q: torch.Tensor,
        idx_k: torch.Tensor,
        **_: object,
    ) -> tuple[None, torch.Tensor] | None:
        """Store, select and attend, if the batch is ours. The indexer has no output of its own."""
        batch, layer_id = self.batches.current, layer.layer_id
        feature = batch.feature
        if feature is None:
            batch.count("attention", "stock")
            return None
        if not batch.is_prefill and q.shape[0] != batch.rows:
            raise RuntimeError(f"nsa_plugin expected {batch.rows} rows, and got {q.shape[0]}")
        k_scale, v_scale = layer.k_scale_float, layer.v_scale_float
        if not self._is_sparse_kv_cached_by_fusion(forward_batch, layer_id):
            slots, scales = forward_batch.out_cache_loc, (k_scale, v_scale, layer.idx_k_scale_float)
            self.kv_pool.set_fused_kv_index_buffer(layer, slots, k, v, idx_k, None, *scales)
        k_cache, v_cache, keys, _no_values = self._get_layer_caches(layer_id, True)
        blocks = feature.select(batch, layer_id, idx_q, keys)
        kv, out = Kv(k_cache, v_cache, k_scale or 1.0, v_scale or 1.0), output_place(forward_batch)
        return None, feature.attend(batch, layer_id, q, kv, blocks, layer.scaling, out)

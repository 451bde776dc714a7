"""Our backend for Qwen's sparse layers: stock's, with each method that we touch overridden.

Stock's metadata is still built, since its indexer stores the new keys by it.
"""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.block_sparse.batch import Requests
from nsa_plugin.serving.block_sparse.batches import Batches
from nsa_plugin.serving.block_sparse.own_keys import OwnKeys
from nsa_plugin.serving.block_sparse.qwen import stock
from nsa_plugin.serving.block_sparse.qwen.model import QwenModel
from nsa_plugin.serving.block_sparse.qwen.reuse import ReusedBlocks
from nsa_plugin.serving.block_sparse.sparse import Kv
from nsa_plugin.serving.block_sparse.stock import output_place
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import decode_mode
from nsa_plugin.serving.stock.protocols import ForwardBatch

_Stock: Any = stock.BACKEND_CLASS.get()
_StockDraft: Any = stock.DRAFT_BACKEND_CLASS.get()


class PluginQwenBackend(_Stock):
    """Serves the target model, the draft's prefill and extend step, or one draft step."""

    def setup(self, model: QwenModel, draft_step: int | None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self.served_model, self.batches = model, Batches(model, self._requests, draft_step)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        batch, model = self.batches.begin(forward_batch), self.served_model
        has_no_prefix = batch.is_prefill and batch.new == batch.total
        if batch.feature and has_no_prefix and model.attends_to_own_keys:
            batch.own_keys = OwnKeys(batch.new, model.layout.page_size, model.device)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self.batches.enter_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self.batches.build_in_graph(forward_batch)

    def _requests(self, forward_batch: ForwardBatch) -> Requests:
        """Stock has an entry for each row. Only a verify batch's are sure to come in equal runs."""
        metadata = self.forward_metadata
        pool_rows, lengths = metadata.row_req_pool_indices, metadata.sequence_lengths
        if decode_mode(forward_batch) is Mode.TARGET_VERIFY:
            drafts = forward_batch.spec_info.draft_token_num
            if len(lengths) == drafts * forward_batch.batch_size:
                return Requests(pool_rows[::drafts], lengths[drafts - 1 :: drafts], drafts)
        return Requests(pool_rows, lengths)

    def set_mtp_shared_sparse_indices(self, state: Any) -> None:
        if state is not None:
            changes.subclass(state, ReusedBlocks).setup(self.served_model.rule)
        super().set_mtp_shared_sparse_indices(state)

    def _forward_extend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        mixed = self._served(*args, **kwargs)
        return super()._forward_extend(*args, **kwargs) if mixed is None else mixed

    def _forward_decode(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        mixed = self._served(*args, **kwargs)
        return super()._forward_decode(*args, **kwargs) if mixed is None else mixed

    def _served(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: ForwardBatch,
        save_kv_cache: bool,
        topk_indices: torch.Tensor,
        **_: object,
    ) -> torch.Tensor | None:
        """Store and attend, if the batch is ours. Then `topk_indices` are block numbers."""
        batch, layer_id, layout = self.batches.current, layer.layer_id, self.served_model.layout
        feature = batch.feature
        if feature is None:
            batch.count("attention", "stock")
            return None
        if save_kv_cache:
            self.kv_layers.layer(layer_id).store(layer, forward_batch.out_cache_loc, k, v)
        if batch.own_keys:
            kv = Kv(batch.own_keys.cache_of(k), batch.own_keys.cache_of(v))
        else:
            cached = self.kv_layers.read(layer_id)
            kv = Kv(cached.key(), cached.value())
        q = q.reshape(-1, layout.heads, layout.width)
        blocks = topk_indices.expand(layout.kv_heads, -1, -1)
        out = output_place(forward_batch)
        return feature.attend(batch, layer_id, q, kv, blocks, layer.scaling, out)


class PluginQwenDraftBackend(_StockDraft):
    """Holds a `PluginQwenBackend` for each draft step. Stock refreshes their graphs itself."""

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        for step in self.attn_backends:
            step.batches.enter_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        for step in self.attn_backends:
            step.batches.build_in_graph(forward_batch)

"""Our backend for DeepSeek-V4 and V4.1. It is stock's, with each method that we touch overridden.

Where its feature does not run, an override passes on any arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.batch import Counts
from nsa_plugin.serving.stock.batches import decode_mode, is_prefill
from nsa_plugin.serving.stock.drafts import step_number
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.v4 import stock
from nsa_plugin.serving.v4.attention import ATTENTION, WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.compressor import Compressor
from nsa_plugin.serving.v4.graphs import EagerImages
from nsa_plugin.serving.v4.indexer.decode import TopkDecode
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.metadata.replay import ReplayMetadata
from nsa_plugin.serving.v4.metadata.v41 import V41Metadata
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.padding import PaddingInGraphs
from nsa_plugin.serving.v4.route import route_prefill
from nsa_plugin.serving.v4.tail_rows import TailRowsInGraphs
from nsa_plugin.serving.v4.v41_indexer.decode import Fp4Decode
from nsa_plugin.serving.v4.v41_indexer.prefill import Fp4Prefill

_Stock: Any = stock.BACKEND_CLASS.get()
_StockDraft: Any = stock.DRAFT_BACKEND_CLASS.get()


class PluginV4Backend(_Stock):
    """Serves the target model, the draft's prefill or extend step, or one draft step."""

    def setup(self, model: V4Model) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self.served_model, self.batch = model, V4Batch.before_any()
        self._prefill, self._decode = model.get(WindowPrefill), model.get(WindowDecode)
        self._attends_in = ATTENTION.name if self._prefill or self._decode else None
        self._selection, self._topk = model.get(PrefillSelection), model.get(TopkDecode)
        self._fp4_prefill, self._fp4_decode = model.get(Fp4Prefill), model.get(Fp4Decode)
        self._metadata = model.get(ReplayMetadata) or model.get(V41Metadata)
        self._compressor = model.get(Compressor)
        self._mailbox: torch.Tensor | None = None
        if self._compressor and not model.launch.is_draft:
            self._mailbox = self._compressor.new_mailbox()
        self._graph_batches: dict[tuple[object, int], V4Batch] = {}
        self._compressing_layer = 0

    @property
    def tables(self) -> Any:
        """Stock's tables of slots and lengths, for the layer that is running."""
        return self.forward_metadata.core_attn_metadata

    # A batch begins when stock builds or refreshes its metadata.

    def _build_forward_metadata(
        self, forward_batch: ForwardBatch, *args: Any, **options: Any
    ) -> Any:
        self.batch = batch = V4Batch(forward_batch, step_number(self), Counts(is_graph=False))
        build = super()._build_forward_metadata
        if batch.is_prefill:
            route_prefill(self.served_model, batch, forward_batch)
            if self._compressor and options.get("use_prefill_cuda_graph"):
                self._compressor.count_prefill_graph(batch)
            if selection := self._selection or self._fp4_prefill:
                return selection.build_tables(build, batch, forward_batch, options)
        return build(forward_batch, *args, **options)

    def init_forward_metadata_prefill(self, *args: Any, **call: Any) -> Any:
        metadata = super().init_forward_metadata_prefill(*args, **call)
        if tail_rows := self.served_model.get(TailRowsInGraphs):
            tail_rows.list_rows(metadata, call)
        return metadata

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        mode = decode_mode(forward_batch)
        if mode and self._metadata:
            self._metadata.before_graph(self, mode, forward_batch, in_capture)
        else:
            super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self.enter_graph(forward_batch, mode)
        if not in_capture:
            self.batch.counts.replay.add()

    def init_forward_metadata_in_graph(self, *args: Any, **kwargs: Any) -> None:
        if not (self._metadata and self._metadata.build_in_graph(self)):
            super().init_forward_metadata_in_graph(*args, **kwargs)

    def enter_graph(
        self, forward_batch: ForwardBatch, mode: Mode | None, counts: Counts | None = None
    ) -> None:
        """Turn to the batch of a decode graph. Draft steps share `counts`."""
        key = mode, forward_batch.batch_size
        if key not in self._graph_batches:
            batch = V4Batch(forward_batch, step_number(self), counts or Counts(is_graph=True))
            if mode and self._metadata:
                batch.count("metadata", "fused")
            self._graph_batches[key] = batch
        self.batch = self._graph_batches[key]

    def can_run_prefill_cuda_graph(self, *args: Any, **kwargs: Any) -> bool:
        if self.served_model.get(EagerImages):
            forward_batch = args[0] if args else kwargs["forward_batch"]
            if forward_batch.contains_mm_inputs():
                return False
        stock_answer = getattr(super(), "can_run_prefill_cuda_graph", None)
        return stock_answer is None or stock_answer(*args, **kwargs)

    # Compression.

    def forward_unified(self, *args: Any, **kwargs: Any) -> None:
        self._note_layer(args, kwargs)
        super().forward_unified(*args, **kwargs)

    def forward_core_compressor(self, *args: Any, **kwargs: Any) -> None:
        self._note_layer(args, kwargs)
        super().forward_core_compressor(*args, **kwargs)

    def forward_indexer_compressor(self, *args: Any, **kwargs: Any) -> None:
        self._note_layer(args, kwargs)
        super().forward_indexer_compressor(*args, **kwargs)

    def _note_layer(self, args: tuple, kwargs: dict) -> None:
        if self._compressor:
            self._compressing_layer = args[2] if len(args) > 2 else kwargs["layer_id"]

    def _forward_compress_all_in_one(self, *args: Any, **call: Any) -> None:
        if not (self._compressor and self._compressor.serves(call)):
            self.batch.count("compressor", "stock")
            return super()._forward_compress_all_in_one(*args, **call)
        plan = self._get_paged_compress_metadata(call["compress_ratio"])
        return self._compressor.compress(
            self.batch, self._compressing_layer, plan, self._mailbox, call
        )

    def _low_ratio_compress_fused(self, *args: Any, **kwargs: Any) -> Any:
        padding = self.served_model.get(PaddingInGraphs)
        if padding is None:
            return super()._low_ratio_compress_fused(*args, **kwargs)
        positions = args[3] if len(args) > 3 else kwargs["pos"]
        with padding.live_slots(self.tables, len(positions)):
            return super()._low_ratio_compress_fused(*args, **kwargs)

    # Selection.

    def forward_c4_indexer(self, *args: Any, **call: Any) -> None:
        stock_select = super().forward_c4_indexer
        if self._selection and is_prefill(call["forward_batch"].forward_mode):
            x, indexer = call["x"][: len(self.tables.positions)], call["c4_indexer"]
            if not call.get("skip_compressor"):
                self.forward_indexer_compressor(
                    x, call["forward_batch"], indexer.layer_id, indexer.compressor
                )
            self._selection.index(self.batch, self.tables, indexer, x, call["q_lora"])
        elif self._topk and not is_prefill(call["forward_batch"].forward_mode):
            with self._topk.in_place_of_stocks(self.batch, call["c4_indexer"].layer_id):
                stock_select(**call)
        else:
            stock_select(*args, **call)

    def _low_ratio_index_topk(self, *args: Any, **options: Any) -> None:
        if not ((self._fp4_prefill or self._fp4_decode) and self._select_fp4(*args, **options)):
            super()._low_ratio_index_topk(*args, **options)

    def _select_fp4(
        self,
        layer: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        req: torch.Tensor,
        pos: torch.Tensor,
        forward_batch: ForwardBatch,
        **_: object,
    ) -> bool:
        """Select for a layer of V4.1, if that is ours in this mode. Hopper passes nothing else."""
        feature = self._fp4_prefill if is_prefill(forward_batch.forward_mode) else self._fp4_decode
        if feature:
            feature.index(self.batch, self.forward_metadata, layer, x, q_lora, pos)
        return feature is not None

    # Attention. Newer releases have `forward` call `_forward_attention`.

    def _use_sparse_prefill(self, *args: Any, **kwargs: Any) -> bool:
        return not self._prefill and super()._use_sparse_prefill(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._attends_in == "forward":
            return self._attend(super().forward, *args, **kwargs)
        return super().forward(*args, **kwargs)

    def _forward_attention(self, *args: Any, **kwargs: Any) -> Any:
        if self._attends_in == "_forward_attention":
            return self._attend(super()._forward_attention, *args, **kwargs)
        return super()._forward_attention(*args, **kwargs)

    def _attend(
        self,
        stock_attend: Callable[..., torch.Tensor],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: ForwardBatch,
        compress_ratio: int,
        save_kv_cache: bool = True,
        attn_sink: Any = None,
        **others: object,
    ) -> torch.Tensor:
        """`others` are for kernels that also rotate their result, which Hopper's do not."""
        mode = forward_batch.forward_mode
        feature = self._prefill if is_prefill(mode) else self._decode
        if feature is None or mode.is_idle() or any(each is not None for each in others.values()):
            if not mode.is_idle():
                self.batch.count("attention", "stock")
            arguments = (q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink)
            return stock_attend(*arguments, **others)
        if save_kv_cache:
            self.store_cache(layer.layer_id, k, forward_batch)
        return feature.attend(self.batch, self.tables, layer.layer_id, compress_ratio, q, attn_sink)


class PluginV4DraftBackend(_StockDraft):
    """Holds a `PluginV4Backend` for each draft step, and refreshes their graphs together."""

    def setup(self, model: V4Model) -> None:
        """Stands in for a constructor, once every step is ours."""
        self._metadata = model.get(ReplayMetadata)
        self._counts: dict[int, Counts] = {}

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        mode, size = decode_mode(forward_batch), forward_batch.batch_size
        if not (mode and self._metadata):
            return super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self._metadata.before_graph(self, mode, forward_batch, in_capture)
        if not in_capture:
            return self._counts[size].replay.add()
        counts = self._counts.setdefault(size, Counts(is_graph=True))
        for step in self.attn_backends:
            step.enter_graph(forward_batch, mode, counts)

    def init_forward_metadata_in_graph(self, *args: Any, **kwargs: Any) -> None:
        if not (self._metadata and self._metadata.build_in_graph(self)):
            super().init_forward_metadata_in_graph(*args, **kwargs)

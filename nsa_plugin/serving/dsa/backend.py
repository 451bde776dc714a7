"""Our backend for stock's "dsa". It is that one, with each method that we touch overridden.

Stock still builds a prefill's metadata, writes the cache and calls its FlashAttention 3 method,
which leads to our kernels here. Masked attention is reached from the layer instead: see
`attention/masked.py`. Where its feature does not run, an override passes on any arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nsa_plugin.serving.batch import Counts
from nsa_plugin.serving.dsa import route, stock
from nsa_plugin.serving.dsa.attention import gathered, sinks
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.parts import AttentionInParts
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.costs import Attention
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.indexer.paged import PagedIndexer
from nsa_plugin.serving.dsa.indexer.pairs import PairedScores
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode, TopkPrefill, routed
from nsa_plugin.serving.dsa.metadata.draft import DraftMetadata
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.dsa.metadata.slots import SlotGathering
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import decode_mode, is_prefill
from nsa_plugin.serving.stock.drafts import step_number
from nsa_plugin.serving.stock.protocols import ForwardBatch

_Stock: Any = stock.BACKEND_CLASS.get()
_StockDraft: Any = stock.DRAFT_BACKEND_CLASS.get()


class _Attending(NamedTuple):
    """What stock's `forward` methods know of a call, and do not pass on to their kernels."""

    layer_id: int
    sinks: torch.Tensor | None


class PluginDsaBackend(_Stock):
    """Serves the target model, the draft's prefill or extend step, or one draft step."""

    def setup(self, model: DsaModel, may_refresh_graphs: bool = True) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self.served_model, self.batch = model, DsaBatch.before_any()
        metadata = model.get(ReplayMetadata) if may_refresh_graphs else None
        slots, pairs = model.get(SlotGathering), model.get(PairedScores)
        self._slots = slots if slots and slots.serves(self) else None
        self.graphs = metadata.for_backend(self, bool(self._slots)) if metadata else None
        self.pairs = pairs.for_backend(self) if pairs else None
        self._overlap, self._paged = model.get(Overlap), model.get(PagedIndexer)
        self._prefill, self._decode = model.get(GatheredPrefill), model.get(GatheredDecode)
        self._kernels: dict[Attention, gathered.SlotAttention | None] = {
            Attention.GATHERED: self._decode or self._prefill,
            Attention.SPLIT: model.get(SplitAttention),
            Attention.PARTS: model.get(AttentionInParts),
        }
        for feature in filter(None, (self._prefill, self._decode)):
            feature.redirect(self)
        self._graph_batches: dict[tuple[object, int], DsaBatch] = {}
        self._attending: _Attending | None = None
        """The attention call in progress, until a kernel of ours takes it."""

    # A batch begins when stock builds or refreshes its metadata.

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self.batch = DsaBatch(forward_batch, step_number(self), Counts(is_graph=False))
        super().init_forward_metadata(forward_batch)
        self._finish_batch("stock")

    def set_dsa_prefill_impl(self, *args: Any, **kwargs: Any) -> None:
        """Stock calls this before it builds a batch's metadata, which depends on our route."""
        super().set_dsa_prefill_impl(*args, **kwargs)
        if self.served_model.deterministic or self.served_model.has_sinks:
            changes.write(self, gathered.DENSE_FORM, False)
        forward_batch = args[0] if args else kwargs.get("forward_batch")
        if forward_batch is not None and self.batch.is_prefill:
            route.route_prefill(self.served_model, self, self.batch, forward_batch)

    def init_cuda_graph_state(self, *args: Any, **kwargs: Any) -> None:
        self._graph_batches = {}
        allocate = self.graphs.allocate if self.graphs else super().init_cuda_graph_state
        allocate(*args, **kwargs)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        mode = decode_mode(forward_batch)
        if mode and self.graphs:
            self.graphs.refresh(forward_batch, mode)
        else:
            super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self.enter_graph(forward_batch, mode)
        if not in_capture:
            self.batch.counts.replay.add()

    def enter_graph(
        self, forward_batch: ForwardBatch, mode: object, counts: Counts | None = None
    ) -> None:
        """Turn to the batch of a graph whose metadata is current. Draft steps share `counts`."""
        key = mode, forward_batch.batch_size
        if key in self._graph_batches:
            self.batch = self._graph_batches[key]
            return
        batch = DsaBatch(forward_batch, step_number(self), counts or Counts(is_graph=True))
        self.batch = self._graph_batches[key] = batch
        self._finish_batch("fused" if mode and self.graphs else "stock")

    def _finish_batch(self, metadata_by: str) -> None:
        batch = self.batch
        batch.metadata = self.forward_metadata
        if not batch.is_prefill:
            route.route_decode(self.served_model, batch)
        batch.count("metadata", metadata_by)
        if not batch.route.exact_topk:
            batch.count("top-k", "stock")

    # Selection.

    def get_topk_transform_method(self, *args: Any, **kwargs: Any) -> Any:
        forward_mode = args[0] if args else kwargs.get("forward_mode")
        if self.batch.route.attention is Attention.MASKED and is_prefill(forward_mode):
            return stock.TOPK_FORMS.get().RAGGED  # rows of the expanded keys
        return super().get_topk_transform_method(*args, **kwargs)

    def get_indexer_metadata(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().get_indexer_metadata(*args, **kwargs)
        batch, model = self.batch, self.served_model
        is_routed = batch.route.exact_topk or batch.split or (batch.is_prefill and self._paged)
        if not (self.pairs or is_routed):
            return metadata
        layer_id = args[0] if args else kwargs["layer_id"]
        if self.pairs:
            self.pairs.expect(layer_id, batch)
        if not is_routed:
            return metadata
        topk = model.get(TopkPrefill) if batch.is_prefill else model.get(TopkDecode)
        return routed(metadata, batch, layer_id, topk if batch.route.exact_topk else None)

    def _get_fused_topk_page_table(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._slots:
            return args[0] if args else kwargs["topk_indices"]
        return super()._get_fused_topk_page_table(*args, **kwargs)

    # Attention.

    def forward_decode(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._attend(super().forward_decode, args, kwargs)

    def forward_extend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._attend(super().forward_extend, args, kwargs)

    def _attend(self, forward: Callable[..., torch.Tensor], args: tuple, kwargs: dict) -> Any:
        layer_id, own_sinks = (args[3] if len(args) > 3 else kwargs["layer"]).layer_id, None
        if self.served_model.has_sinks and self.batch.route.attention is not Attention.STOCK:
            own_sinks = kwargs.pop(sinks.KEYWORD).detach()
        if self._overlap and not self.use_fused_topk:
            self._overlap.join()  # its positions are about to be turned into slots
        self._attending = _Attending(layer_id, own_sinks)
        if self._slots:
            result = self._slots.attend(self, self.batch, layer_id, forward, args, kwargs)
        else:
            result = forward(*args, **kwargs)
        if self._attending is not None:
            self.batch.count("attention", "stock")
        return result

    def _forward_fa3(self, *args: Any, **call: Any) -> torch.Tensor:
        """For a kernel of ours, the seam's check has seen that we know all of `call`."""
        if self._overlap:
            self._overlap.join()
        batch, attending = self.batch, self._attending
        if batch.route.attention is Attention.STOCK or attending is None:
            return super()._forward_fa3(*args, **call)
        self._attending = None
        q_nope, q_rope, scale = call["q_nope"], call["q_rope"], call["sm_scale"]
        cache, slots = call["kv_cache"].flatten(1), call["page_table"][: q_nope.shape[0]]
        inputs = gathered.Call(q_nope, q_rope, cache, slots, scale, attending.sinks)
        return self.routed_kernel(attending.layer_id).attend(batch, attending.layer_id, inputs)

    def routed_kernel(self, layer_id: int) -> gathered.SlotAttention:
        form = self.batch.route.attention
        if form is Attention.SPLIT and layer_id in self.served_model.window_layers:
            form = Attention.GATHERED  # a window costs less to read than its queries to exchange
        kernel = self._kernels.get(form)
        assert kernel is not None, "the batch's route is one of ours, and its selection names slots"
        return kernel


class PluginDraftBackend(_StockDraft):
    """Holds a `PluginDsaBackend` for each draft step, and refreshes their graphs together."""

    def setup(self, metadata: DraftMetadata) -> None:
        """Stands in for a constructor, once every step is ours."""
        self.graphs = metadata.for_steps(self.attn_backends)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.graphs.allocate(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        counts = self.graphs.refresh(forward_batch)
        if not in_capture:
            counts.replay.add()

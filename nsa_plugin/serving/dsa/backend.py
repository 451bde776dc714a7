"""The backend under `NSA_PLUGIN_FAST`. It gives each batch its route, and dispatches on it.

Stock still builds the batch's metadata, writes the cache and calls its FlashAttention 3 method,
which is replaced here. Masked attention is reached from the layer: see `attention/masked.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention import gathered, parts, split
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill, Site
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
from nsa_plugin.serving.dsa.attention.parts import AttentionInParts
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.counted import CountedBackend
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.indexer.pairs import PairedScores, Pairs
from nsa_plugin.serving.dsa.indexer.pooled import SplitPooledIndexer
from nsa_plugin.serving.dsa.indexer.prefill import SplitIndexer, TopkPrefill
from nsa_plugin.serving.dsa.indexer.topk import RoutedMetadata, Selecting, TopkDecode
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import FastPath
from nsa_plugin.serving.route import Attention, Route
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.protocols import ForwardBatch, ForwardMode

_ATTEND = {
    Attention.GATHERED: gathered.attend,
    Attention.SPLIT: split.attend,
    Attention.PARTS: parts.attend,
}


class PluginAttentionBackend(CountedBackend):
    """It works over stock's replay metadata or ours. `fast.PluginFastBackend` has ours."""

    stocks_parts: tuple[str, ...] = ()
    use_mha: bool

    def setup_fast(self, fast: FastPath[DsaModel]) -> None:
        """This must come before graph state is built, which depends on the decode kernel."""
        self.fast, self.checks = fast, fast.model.spot_checks()
        if fast.model.pools_keys:  # that indexer's top-k does not pass through us
            self.stocks_parts = ("top-k",)
        self.overlap = fast.get(Overlap)
        paired = fast.get(PairedScores)
        self.pairs: Pairs | None = paired.for_backend(self) if paired else None
        for feature in (fast.get(GatheredDecode), fast.get(GatheredPrefill)):
            if feature:
                feature.redirect(self)
        self._gathering = Attention.PARTS if fast.get(AttentionInParts) else Attention.GATHERED
        self._prefill_route = Route(Attention.STOCK, exact_topk=False)
        self._site: Site | None = None
        """The layer and the batch of the attention call in progress."""

    def route_of(self, mode: ForwardMode | None) -> Route:
        """Return the current batch's route. A decode's follows from its number of rows."""
        if mode not in MODES:
            return self._prefill_route
        rows, topk = len(self.forward_metadata.dsa_seqlens_expanded), self.fast.get(TopkDecode)
        attention = self._gathering if self.fast.get(GatheredDecode) else Attention.STOCK
        return Route(attention, exact_topk=topk is not None and topk.serves(rows))

    def set_dsa_prefill_impl(self, forward_batch: ForwardBatch | None = None) -> None:
        """Stock calls this before it builds a batch's metadata, so the route is made here."""
        super().set_dsa_prefill_impl(forward_batch)
        if self.fast.model.deterministic:
            changes.write(self, gathered.DENSE_FORM, False)
        if forward_batch is not None and forward_batch.forward_mode not in MODES:
            self._prefill_route = self._route_prefill(forward_batch)

    def _route_prefill(self, batch: ForwardBatch) -> Route:
        fast, model = self.fast, self.fast.model
        lengths = costs.Prefill(batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), model.top_k)
        is_plain = batch.forward_mode.is_extend_without_speculative() and sum(lengths.new) > 0
        masked, topk = fast.get(MaskedPrefill), fast.get(TopkPrefill)
        split_indexer = fast.get(SplitIndexer) or fast.get(SplitPooledIndexer)
        others = []
        if is_plain and masked and masked.can_serve(self, lengths):
            others.append(Attention.MASKED)
        if is_plain and fast.get(SplitAttention):
            others.append(Attention.SPLIT)

        attention = self._gathering
        if self.use_mha:  # stock's dense form, for requests within top-k
            attention = Attention.STOCK
        elif others:
            attention = costs.fastest_attention(lengths, model.shape, model.ranks(), others)
        if attention is Attention.GATHERED and not fast.get(GatheredPrefill):
            attention = Attention.STOCK
        return Route(
            attention,
            exact_topk=topk is not None and topk.serves(self, lengths),
            split_indexer=is_plain and split_indexer is not None and split_indexer.serves(lengths),
        )

    def get_topk_transform_method(self, forward_mode: ForwardMode | None = None) -> Any:
        if forward_mode not in MODES and self._prefill_route.attention is Attention.MASKED:
            return TopkTransformMethod.RAGGED  # rows of the expanded keys
        return super().get_topk_transform_method(forward_mode)

    def get_indexer_metadata(self, layer_id: int, forward_batch: ForwardBatch) -> RoutedMetadata:
        stock = super().get_indexer_metadata(layer_id, forward_batch)
        if self.pairs:
            self.pairs.expect(layer_id, forward_batch)
        route, place = self.route_of(forward_batch.forward_mode), self.place_of(forward_batch)
        selecting = Selecting(self, route, layer_id, place, self.checks)
        return RoutedMetadata(**vars(stock), selecting=selecting)

    def _attend(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        layer, batch = self.layer_and_batch(args, kwargs)
        route = self.route_of(batch.forward_mode)
        if self.overlap and not self.use_fused_topk:
            self.overlap.join()  # its positions are about to be turned into slots
        site = self._site = Site(route, layer.layer_id, self.place_of(batch))
        try:
            result = super()._attend(forward, *args, **kwargs)
        finally:
            unclaimed, self._site = self._site is site, None
        if unclaimed:
            self.launched("attention", "stock")
        return result

    def _forward_fa3(self, **call: Any) -> torch.Tensor:
        """The seam's check has seen that `call` has no argument that we do not know."""
        if self.overlap:
            self.overlap.join()
        site = self._site
        if site is None or site.route.attention is Attention.STOCK:
            return super()._forward_fa3(**call)
        self._site = None
        q_nope, q_rope, scale = call["q_nope"], call["q_rope"], call["sm_scale"]
        cache, slots = call["kv_cache"].flatten(1), call["page_table"][: len(q_nope)]
        out = _ATTEND[site.route.attention](self, q_nope, q_rope, cache, slots, scale)
        if self.checks:
            gathered.check(self.checks, site, q_nope, q_rope, cache, slots, scale, out)
        return out

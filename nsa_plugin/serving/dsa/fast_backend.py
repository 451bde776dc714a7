"""The backend that also computes attention and top-k, under `NSA_PLUGIN_FAST`.

Stock still writes the cache, picks the form of the selection and calls its FlashAttention 3 method,
or its dense one. Those two are replaced.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

from nsa_plugin.kernels.attention.masked import masked_attention
from nsa_plugin.kernels.attention.sparse_mla import sparse_mla_attention
from nsa_plugin.serving.dsa import routes
from nsa_plugin.serving.dsa.backend import PluginBackend
from nsa_plugin.serving.dsa.buffers import MODES
from nsa_plugin.serving.dsa.overlap import Overlap
from nsa_plugin.serving.dsa.pairs import Pairs
from nsa_plugin.serving.dsa.prefill_graphs import PrefillGraphs
from nsa_plugin.serving.dsa.protocols import AttentionLayer, StockMetadata
from nsa_plugin.serving.dsa.spot_checks import SpotChecks, sampled_rows
from nsa_plugin.serving.dsa.topk import ExactTopk, kept_selection
from nsa_plugin.serving.protocols import ForwardBatch, ForwardMode
from nsa_plugin.verify.attention import compare_gathered, compare_masked

INVARIANT_SPLITS = 8
"""Deterministic inference needs one count for every batch. This one is never far from the best."""


@dataclass(frozen=True)
class Kernels:
    """Which of ours serve a backend."""

    rank: routes.Rank
    gathered_decode: bool
    gathered_prefill: bool
    masked_prefill: bool
    topk_decode: bool
    topk_prefill: bool
    deterministic: bool


class PluginFastBackend(PluginBackend):
    use_mha: bool

    def setup_fast(
        self,
        kernels: Kernels,
        checks: SpotChecks | None,
        overlap: Overlap | None,
        pairs: Pairs | None,
        prefill_graphs: PrefillGraphs | None,
    ) -> None:
        """This must come before graph state is built, which depends on the decode kernel."""
        self.kernels, self._checks, self._masked = kernels, checks, False
        self.overlap, self.pairs, self._prefill_graphs = overlap, pairs, prefill_graphs
        if kernels.gathered_decode:
            self.dsa_decode_impl = "fa3"
        if kernels.gathered_prefill:
            self.dsa_prefill_impl, self.enable_auto_select_prefill_impl = "fa3", False

    def is_masked(self, mode: ForwardMode | None) -> bool:
        """Whether the current batch is. A decode graph does not reset the last prefill's choice."""
        return self._masked and mode not in MODES

    def _prefers_masked(self, batch: ForwardBatch) -> bool:
        if not (self.kernels.masked_prefill and batch.forward_mode.is_extend_without_speculative()):
            return False
        new, total = batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist()
        return routes.masked_wins(self.kernels.rank, new, total, self.dsa_index_topk)

    def set_dsa_prefill_impl(self, forward_batch: ForwardBatch | None = None) -> None:
        super().set_dsa_prefill_impl(forward_batch)
        self._masked = False
        if self.kernels.deterministic:
            self.use_mha = False
        elif not self.use_mha and forward_batch and self._prefers_masked(forward_batch):
            # Ask again without the limit on length, so that stock's other conditions still hold.
            with envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD.override(sys.maxsize):
                super().set_dsa_prefill_impl(forward_batch)
            graphs, tokens = self._prefill_graphs, sum(forward_batch.extend_seq_lens_cpu)
            self._masked = self.use_mha or bool(graphs and graphs.can_mask(tokens))

    def get_topk_transform_method(self, forward_mode: ForwardMode | None = None) -> Any:
        if self.is_masked(forward_mode):
            return TopkTransformMethod.RAGGED  # rows of the expanded keys
        return super().get_topk_transform_method(forward_mode)

    def get_indexer_metadata(self, layer_id: int, forward_batch: ForwardBatch) -> object:
        metadata = super().get_indexer_metadata(layer_id, forward_batch)
        if self._selects(forward_batch.forward_mode):
            ExactTopk.adopt(metadata, layer_id, self.place_of(forward_batch), self._checks)
        if self.pairs:
            self.pairs.expect(layer_id, forward_batch)
        return metadata

    def kernels_of(self, mode: ForwardMode) -> dict[str, str]:
        if self.is_masked(mode):
            attention = "masked"
        else:
            attention = "gathered" if self._gathers(mode) and not self.use_mha else "stock"
        return {"attention": attention, "top-k": "exact" if self._selects(mode) else "stock"}

    def _gathers(self, mode: ForwardMode) -> bool:
        return self.kernels.gathered_decode if mode in MODES else self.kernels.gathered_prefill

    def _selects(self, mode: ForwardMode) -> bool:
        if mode not in MODES:
            return self.kernels.topk_prefill
        is_few = len(self.forward_metadata.dsa_seqlens_expanded) <= routes.MOST_TOPK_DECODE_ROWS
        return self.kernels.topk_decode and (is_few or self.kernels.deterministic)

    def _attend(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """Note the layer and the batch, which stock does not pass on to `_forward_fa3`."""
        layer, batch = self.layer_and_batch(args, kwargs)
        self._gathering = self._gathers(batch.forward_mode)
        self._layer_id, self._place = layer.layer_id, self._checks and self.place_of(batch)
        return super()._attend(forward, *args, **kwargs)

    def _forward_fa3(self, **call: Any) -> torch.Tensor:
        if self.overlap:
            self.overlap.join()
        if not self._gathering:
            return super()._forward_fa3(**call)
        q_nope, q_rope, scale = call["q_nope"], call["q_rope"], call["sm_scale"]
        cache, slots = call["kv_cache"].flatten(1), call["page_table"][: len(q_nope)]
        splits = INVARIANT_SPLITS if self.kernels.deterministic else None
        out = sparse_mla_attention(q_nope, q_rope, cache, slots, scale, splits=splits)
        layer, place = self._layer_id, self._place
        if self._checks and place and self._checks.covers(layer, len(out)):
            check = partial(compare_gathered, place, f"layer {layer} attention", cache, scale)
            self._checks.add("gathered attention", place, layer, check, q_nope, q_rope, slots, out)
        return out

    def _forward_standard_mha(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: AttentionLayer,
        forward_batch: ForwardBatch,
        metadata: StockMetadata,
    ) -> torch.Tensor:
        if not self._masked:
            return super()._forward_standard_mha(q, k, v, layer, forward_batch, metadata)
        heads, key_width, value_width, _ = self.kernels.rank
        q, k = q.view(-1, heads, key_width), k.view(-1, heads, key_width)
        rows = kept_selection(metadata)[: len(q)]
        return self.attend_masked(q, k, v.view(-1, heads, value_width), rows, layer, forward_batch)

    def attend_masked(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        selection: torch.Tensor,
        layer: AttentionLayer,
        batch: ForwardBatch,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        metadata = self.forward_metadata
        inputs = (q, k, v, selection, metadata.cu_seqlens_q, metadata.cu_seqlens_k, layer.scaling)
        out = masked_attention(*inputs, max_seqlen_k=metadata.max_seq_len_k, out=out)
        if self._checks and self._checks.covers(layer.layer_id, len(out)):
            place, name = self.place_of(batch), f"layer {layer.layer_id} attention"
            rows = range(len(out))[sampled_rows(len(out))]
            check = partial(compare_masked, place, name, inputs, rows)
            self._checks.add("masked attention", place, layer.layer_id, check, out)
        return out

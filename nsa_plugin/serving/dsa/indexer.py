"""DeepSeek-V3.2's indexer with its front fused.

Stock has a fused route for GLM, without the Hadamard rotation. We send V3.2 down that route and
replace its steps, keeping the rotation: without it, stock would misread our keys, with no error.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.serving.dsa.buffers import MODES, place_of
from nsa_plugin.serving.dsa.overlap import Branch, Overlap, now
from nsa_plugin.serving.protocols import ForwardBatch
from nsa_plugin.verify.attention import PADDING_SLOTS
from nsa_plugin.verify.indexer import compare_keys, compare_queries
from nsa_plugin.verify.report import Place

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.spot_checks import SpotChecks

MOST_ROWS_SIDE_BY_SIDE = 1024
"""With more, each projection fills the GPU by itself."""


class FusedIndexer(stock.Indexer):
    def setup(self, checks: SpotChecks | None, overlap: Overlap | None = None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self.use_dsa_indexer_fusion, self._checks, self._overlap = True, checks, overlap

    def _maybe_rotate(self, x: torch.Tensor) -> torch.Tensor:
        return stock.rotate_activation(x)

    def _fused_k_weights(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.wk(x)[0], self._weights_proj_bf16_in_fp32_out(x)

    def _fused_k_prepare_and_store(
        self,
        key_raw: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        layer_id: int,
        act_quant: object = None,
        out_cache_loc: torch.Tensor | None = None,
    ) -> None:
        slots = (
            forward_batch.out_cache_loc if out_cache_loc is None else out_cache_loc
        ).contiguous()
        cache = get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id=layer_id)
        norm = (self.k_norm.weight, self.k_norm.bias, self.k_norm.variance_epsilon)
        table = self._indexer_cos_sin_cache
        store_index_keys(key_raw, *norm, positions, table, cache, slots)
        if self._checks and self._checks.covers(layer_id, len(key_raw)):
            place = _place_of(forward_batch, key_raw)
            check = partial(compare_keys, place, f"layer {layer_id} index", norm, table, cache)
            check = partial(check, first_slot=PADDING_SLOTS)
            self._checks.add("index keys", place, layer_id, check, key_raw, positions, slots)

    def _fused_q_prepare_and_store(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        layer_id: int,
        act_quant: object,
        *,
        num_tokens: int | None = None,
        enable_dual_stream: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        real = slice(num_tokens)
        positions, slots = positions[real], forward_batch.out_cache_loc[real]
        # The three projections read different weights, and each leaves most of the GPU idle.
        start = None
        if enable_dual_stream and len(x) <= MOST_ROWS_SIDE_BY_SIDE and is_capturing(x):
            start = (self._overlap and self._overlap.hidden_ready()) or now()
        gate_branch, key_branch = (Branch(name, x.device, start) for name in ("gates", "keys"))
        with gate_branch.stream():
            gates = self._weights_proj_bf16_in_fp32_out(x)[real]
        with key_branch.stream():
            keys = self.wk(x)[0][real]
            self._fused_k_prepare_and_store(keys, positions, forward_batch, layer_id, None, slots)
        queries = self.wq_b(q_lora)[0][real].view(-1, self.n_heads, self.head_dim)
        gate_branch.join()
        table, gate_scale = self._indexer_cos_sin_cache, self.softmax_scale * self.n_heads**-0.5
        codes, weights = index_queries(queries, gates, positions, table, gate_scale)
        if self._checks and self._checks.covers(layer_id, len(queries)):
            place = _place_of(forward_batch, queries)
            check = partial(compare_queries, place, f"layer {layer_id} index", table, gate_scale)
            inputs = (queries, gates, positions, codes.view(torch.uint8), weights)
            self._checks.add("index queries", place, layer_id, check, *inputs)
        key_branch.join()
        return codes, weights[..., None]


def _place_of(batch: ForwardBatch, tokens: torch.Tensor) -> Place:
    """A prefill graph serves any number of requests, so its size is counted in tokens."""
    in_prefill_graph = batch.forward_mode not in MODES and is_capturing(tokens)
    return Place("prefill graph", len(tokens)) if in_prefill_graph else place_of(batch)

"""Stock's indexer with our kernels for its projections. `projections.py` has its seams."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.indexer.projections import GATES, HADAMARD, IS_FUSED, KV_POOL
from nsa_plugin.serving.dsa.stock import INDEXER_CLASS
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import is_prefill, place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.streams import Branch, now
from nsa_plugin.serving.verifier.checks import Checks, Op
from nsa_plugin.verify.attention import PADDING_SLOTS
from nsa_plugin.verify.indexer import compare_keys, compare_queries
from nsa_plugin.verify.report import Place

MAX_ROWS_SIDE_BY_SIDE = 1024
"""With more, each projection fills the GPU by itself."""
_KEYS = Op("index keys", "index", partial(compare_keys, first_slot=PADDING_SLOTS))
_QUERIES = Op("index queries", "index", compare_queries)
_Stock: Any = INDEXER_CLASS.get()


class FusedIndexer(_Stock):
    def setup(self, checks: Checks, overlap: Overlap | None = None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        changes.write(self, IS_FUSED, True)
        self._checks, self._overlap = checks, overlap

    def _gates(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self, GATES.name)(x)

    def _maybe_rotate(self, x: torch.Tensor) -> torch.Tensor:
        return HADAMARD(x)

    def _fused_k_weights(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.wk(x)[0], self._gates(x)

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
        cache = KV_POOL().get_index_k_with_scale_buffer(layer_id=layer_id)
        norm = gain, bias, eps = self.k_norm.weight, self.k_norm.bias, self.k_norm.variance_epsilon
        table = self._indexer_cos_sin_cache
        store_index_keys(key_raw, gain, bias, eps, positions, table, cache, slots)
        if self._checks.is_on:
            place, by_row = _place_of(forward_batch, key_raw), (key_raw, positions, slots)
            self._checks.call(_KEYS, place, layer_id, (norm, table, cache), by_row)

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
        if enable_dual_stream and len(x) <= MAX_ROWS_SIDE_BY_SIDE and is_capturing(x):
            start = (self._overlap and self._overlap.hidden_ready()) or now()
        gate_branch, key_branch = (Branch(name, x.device, start) for name in ("gates", "keys"))
        with gate_branch.stream():
            gates = self._gates(x)[real]
        with key_branch.stream():
            keys = self.wk(x)[0][real]
            self._fused_k_prepare_and_store(keys, positions, forward_batch, layer_id, None, slots)
        queries = self.wq_b(q_lora)[0][real].view(-1, self.n_heads, self.head_dim)
        gate_branch.join()
        table, gate_scale = self._indexer_cos_sin_cache, self.softmax_scale * self.n_heads**-0.5
        codes, weights = index_queries(queries, gates, positions, table, gate_scale)
        if self._checks.is_on:
            place = _place_of(forward_batch, queries)
            by_row = queries, gates, positions, codes.view(torch.uint8), weights
            self._checks.call(_QUERIES, place, layer_id, (table, gate_scale), by_row)
        key_branch.join()
        return codes, weights[..., None]


def _place_of(batch: ForwardBatch, tokens: torch.Tensor) -> Place:
    """A prefill graph serves any number of requests, so its size is counted in tokens."""
    in_prefill_graph = is_prefill(batch.forward_mode) and is_capturing(tokens)
    return Place("prefill graph", len(tokens)) if in_prefill_graph else place_of(batch)

"""DeepSeek-V3.2's indexer with its front fused.

The front is what comes before the scores: index queries and keys are projected, rotated and
quantised, and the keys stored. Stock has a fused route for GLM, without the Hadamard rotation. We
send V3.2 down that route and replace its steps, keeping the rotation: without it, stock would
misread our keys, with no error.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from nsa_plugin.kernels.common.checks import INDEX
from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.kernels.select import indexer as kernels
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, INDEXER_MODULE
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.batches import MODES, place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch, HfConfig
from nsa_plugin.serving.stock.seam import calls, overrides, reads, writes
from nsa_plugin.serving.streams import Branch, now
from nsa_plugin.serving.verifier.spot_checks import SpotChecks
from nsa_plugin.verify.attention import PADDING_SLOTS
from nsa_plugin.verify.indexer import compare_keys, compare_queries
from nsa_plugin.verify.report import Place

FUSED_BY_STOCK = "stock's is fused already for this model"
FUSED_FRONT = overrides(
    f"{INDEXER}._fused_q_prepare_and_store",
    "x, q_lora, positions, forward_batch, layer_id, act_quant, num_tokens, enable_dual_stream",
    "It projects, rotates and quantises V3.2's index queries and keys.",
    mirrored=True,
)
_IS_FUSED = writes(f"{INDEXER}.use_dsa_indexer_fusion", "It sends V3.2 down GLM's fused route.")
_GATES = calls(
    f"{INDEXER}._project_head_gates|_weights_proj_bf16_in_fp32_out", "x", "It projects the gates."
)
MAX_ROWS_SIDE_BY_SIDE = 1024
"""With more, each projection fills the GPU by itself."""


class IndexerFront(FastFeature[DsaModel]):
    name, part = "fused indexer front", "indexer"
    seams = (
        FUSED_FRONT,
        _IS_FUSED,
        _GATES,
        overrides(
            f"{INDEXER}._fused_k_prepare_and_store",
            "key_raw, positions, forward_batch, layer_id, act_quant, out_cache_loc",
            "One kernel normalises, rotates, quantises and stores V3.2's index keys.",
            mirrored=True,
        ),
        overrides(f"{INDEXER}._fused_k_weights", "x", "V3.2 projects keys and gates apart."),
        overrides(f"{INDEXER}._maybe_rotate", "x", "V3.2 keeps its Hadamard rotation."),
        calls(f"{INDEXER_MODULE}.rotate_activation", "x", "It is that rotation."),
        reads(f"{INDEXER}._indexer_cos_sin_cache", "It is RoPE's table."),
        reads(
            f"{INDEXER}.forward_cuda",
            "It chooses the fused route, and must do nothing else for it.",
            mirrored=True,
        ),
    )

    @staticmethod
    def mismatch(config: HfConfig) -> str | None:
        is_glms = getattr(config, "indexer_rope_interleave", False)
        return "it is V3.2's, and stock fuses this model's" if is_glms else None

    def obstacle(self) -> str | None:
        indexers = self.model.indexers
        if is_fused_by_stock(self.model):
            return FUSED_BY_STOCK
        known = (type(i) in (stock.Indexer, FusedIndexer) and is_v32s(i) for i in indexers)
        if not indexers or not all(known):
            return "it is not DeepSeek-V3.2's"
        return key_store_obstacle(self.model)

    def install(self) -> None:
        # The front treats all tokens alike, so in a sample the target stands for the draft.
        is_sampled = self.model.watcher and self.model.watcher.verifier.is_sampling
        checks = None if is_sampled and self.model.is_draft else self.model.spot_checks()
        for indexer in self.model.indexers:
            changes.subclass(indexer, FusedIndexer).setup(checks, self.fast.get(Overlap))

    def warm_up(self) -> None:
        heads, device = self.model.indexers[0].n_heads, self.model.device
        many = kernels.MAX_NARROW_ROWS // heads + 1
        vectors = torch.zeros(many, heads, kernels.WIDTH, dtype=torch.bfloat16, device=device)
        gates = vectors.new_zeros(many, heads, dtype=torch.float32)
        table, gain = gates.new_zeros(1, kernels.ROTARY), gates.new_zeros(kernels.WIDTH)
        cache = vectors.new_zeros(1, kernels.PAGE_BYTES, dtype=torch.uint8)
        for position_type in INDEX:
            positions = vectors.new_zeros(many, dtype=position_type)
            for tokens in (slice(1), slice(many)):
                index_queries(vectors[tokens], gates[tokens], positions[tokens], table, 1.0)
            for slot_type in INDEX:
                key, slot = vectors[:1, 0], vectors.new_zeros(1, dtype=slot_type)
                store_index_keys(key, gain, gain, 1e-6, positions[:1], table, cache, slot)


def is_fused_by_stock(model: DsaModel) -> bool:
    return any(type(i) is stock.Indexer and i.use_dsa_indexer_fusion for i in model.indexers)


def key_store_obstacle(model: DsaModel) -> str | None:
    """Name what would add a step to projecting and storing the index keys."""
    if flags.has_lora(model.flags):
        return "LoRA"
    is_split = hasattr(model.backend.token_to_kv_pool, "_is_layer_owned")
    return "the cache is split by layer" if is_split else None


def is_v32s(indexer: Any) -> bool:
    return (
        (indexer.head_dim, indexer.rope_head_dim, indexer.scale_fmt) == (128, 64, "ue8m0")
        and indexer.rotary_emb.is_neox_style
        and indexer._indexer_cos_sin_cache.dtype == torch.float32
        and getattr(indexer.k_norm, "bias", None) is not None
        and indexer.k_norm.weight.dtype == torch.float32
        and getattr(indexer, "apply_hadamard", True)
        and not getattr(indexer, "bf16_head_gate", False)
    )


class FusedIndexer(stock.Indexer):
    def setup(self, checks: SpotChecks | None, overlap: Overlap | None = None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        changes.write(self, _IS_FUSED, True)
        self._checks, self._overlap = checks, overlap

    def _gates(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self, _GATES.name)(x)

    def _maybe_rotate(self, x: torch.Tensor) -> torch.Tensor:
        return stock.rotate_activation(x)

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
        cache = get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id=layer_id)
        norm = gain, bias, eps = self.k_norm.weight, self.k_norm.bias, self.k_norm.variance_epsilon
        table = self._indexer_cos_sin_cache
        store_index_keys(key_raw, gain, bias, eps, positions, table, cache, slots)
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
        if self._checks and self._checks.covers(layer_id, len(queries)):
            place = _place_of(forward_batch, queries)
            check = partial(compare_queries, place, f"layer {layer_id} index", table, gate_scale)
            code_bytes = codes.view(torch.uint8)
            self._checks.add(
                "index queries",
                place,
                layer_id,
                check,
                queries,
                gates,
                positions,
                code_bytes,
                weights,
            )
        key_branch.join()
        return codes, weights[..., None]


def _place_of(batch: ForwardBatch, tokens: torch.Tensor) -> Place:
    """A prefill graph serves any number of requests, so its size is counted in tokens."""
    in_prefill_graph = batch.forward_mode not in MODES and is_capturing(tokens)
    return Place("prefill graph", len(tokens)) if in_prefill_graph else place_of(batch)

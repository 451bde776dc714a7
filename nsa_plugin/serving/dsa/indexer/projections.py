"""DeepSeek-V3.2's indexer with its projections fused.

Before the scores, index queries and keys are projected, rotated and quantised, and the keys stored.
Stock has a fused route for GLM, without the Hadamard rotation. We send V3.2 down that route and
replace its steps, keeping the rotation: without it, stock would misread our keys, with no error.
"""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.kernels.common.checks import INDEX
from nsa_plugin.kernels.select import indexer as kernels
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, INDEXER_CLASS, INDEXER_MODULE
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import LORA, Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, overrides, reads, writes
from nsa_plugin.serving.verifier.checks import Checks

FUSED_QUERIES = overrides(
    f"{INDEXER}._fused_q_prepare_and_store",
    "x, q_lora, positions, forward_batch, layer_id, act_quant, num_tokens, enable_dual_stream",
    "It projects, rotates and quantises V3.2's index queries and keys.",
    mirrored=True,
)
IS_FUSED = writes(f"{INDEXER}.use_dsa_indexer_fusion", "It sends V3.2 down GLM's fused route.")
GATES = calls(
    f"{INDEXER}._project_head_gates|_weights_proj_bf16_in_fp32_out", "x", "It projects the gates."
)
HADAMARD = calls(f"{INDEXER_MODULE}.rotate_activation", "x", "It is that rotation.")
KV_POOL = calls(
    "sglang.srt.model_executor.forward_context.get_token_to_kv_pool", "", "It has the index keys."
)


class FusedProjections(Feature[DsaModel]):
    name, switch = "fused indexer projections", "indexer"
    conflicts = (LORA,)
    seams = (
        FUSED_QUERIES,
        IS_FUSED,
        GATES,
        overrides(
            f"{INDEXER}._fused_k_prepare_and_store",
            "key_raw, positions, forward_batch, layer_id, act_quant, out_cache_loc",
            "One kernel normalises, rotates, quantises and stores V3.2's index keys.",
            mirrored=True,
        ),
        overrides(f"{INDEXER}._fused_k_weights", "x", "V3.2 projects keys and gates apart."),
        overrides(f"{INDEXER}._maybe_rotate", "x", "V3.2 keeps its Hadamard rotation."),
        HADAMARD,
        KV_POOL,
        INDEXER_CLASS,
        reads(f"{INDEXER}._indexer_cos_sin_cache", "It is RoPE's table."),
        reads(
            f"{INDEXER}.forward_cuda",
            "It chooses the fused route, and must do nothing else for it.",
            mirrored=True,
        ),
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        """GLM's rotary layout marks the indexer that stock fuses itself."""
        return not getattr(launch.config, "indexer_rope_interleave", False)

    def obstacle(self) -> str | None:
        indexers = self.model.indexers
        if is_fused_by_stock(self.model):
            return "stock's are fused already for this model"
        if not indexers or not all(map(is_v32s, indexers)):
            return "the indexer is not DeepSeek-V3.2's"
        return key_store_obstacle(self.model)

    def install(self) -> None:
        from nsa_plugin.serving.dsa.indexer.fused_indexer import FusedIndexer

        # These steps treat all tokens alike, so in a sample the target stands for the draft.
        model = self.model
        is_sampled = model.watcher and model.watcher.verifier.is_sampling
        checks = Checks() if is_sampled and model.launch.is_draft else model.checks
        for indexer in model.indexers:
            changes.subclass(indexer, FusedIndexer).setup(checks, model.get(Overlap))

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
    unchanged = (each for each in model.indexers if type(each) is INDEXER_CLASS.get())
    return any(indexer.use_dsa_indexer_fusion for indexer in unchanged)


def key_store_obstacle(model: DsaModel) -> str | None:
    """Name what would add a step to projecting and storing the index keys."""
    is_split = hasattr(model.backend.token_to_kv_pool, "_is_layer_owned")
    return "the cache is split by layer" if is_split else None


def is_v32s(indexer: Any) -> bool:
    return (
        type(indexer) is INDEXER_CLASS.get()
        and (indexer.head_dim, indexer.rope_head_dim, indexer.scale_fmt) == (128, 64, "ue8m0")
        and indexer.rotary_emb.is_neox_style
        and indexer._indexer_cos_sin_cache.dtype == torch.float32
        and getattr(indexer.k_norm, "bias", None) is not None
        and indexer.k_norm.weight.dtype == torch.float32
        and getattr(indexer, "apply_hadamard", True)
        and not getattr(indexer, "bf16_head_gate", False)
    )

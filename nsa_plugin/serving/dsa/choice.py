"""Which fast kernels a worker gets, given the operator's wishes, the model and the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.masked import KEYS_PER_TILE
from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.select.topk import MOST_K
from nsa_plugin.serving.adapter import DETERMINISTIC, refuse_determinism
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.compat import flags
from nsa_plugin.serving.dsa import routes, seams
from nsa_plugin.serving.dsa.indexer import FusedIndexer
from nsa_plugin.serving.features import Feature, Report
from nsa_plugin.serving.protocols import ModelRunner

_NEEDED_FOR_DETERMINISM = (
    seams.GATHERED_DECODE,
    seams.GATHERED_PREFILL,
    seams.TOPK_DECODE,
    seams.TOPK_PREFILL,
)


class Choice:
    """The choice for one model, the target or the draft."""

    def __init__(
        self, backend: Any, runner: ModelRunner, parts: frozenset[str], deterministic: bool
    ) -> None:
        self._backend, self._runner = backend, runner
        self._flags = flags.resolved(runner.server_args)
        self.is_draft = runner.is_draft_worker
        self._parts, self.deterministic = parts, deterministic
        modules: list[Any] = list(runner.model.modules())
        self.layers = [module for module in modules if hasattr(module, "attn_mha")]
        self.indexers = [module for module in modules if isinstance(module, Indexer)]
        heads, key_width = backend.num_q_heads, backend.qk_nope_head_dim + backend.qk_rope_head_dim
        kv = "FP8" if backend.dsa_kv_cache_store_fp8 else "bf16"
        self.rank = routes.Rank(heads, key_width, runner.model_config.v_head_dim, kv)
        self._obstacles: dict[Feature, str | None] = {}
        self._choose(seams.MASKED_PREFILL, "prefill", self._masked_obstacle)
        self._choose(seams.GATHERED_PREFILL, "prefill", self._gathered_obstacle)
        self._choose(seams.GATHERED_DECODE, "decode", self._gathered_obstacle)
        if kv == "FP8":
            self._choose(seams.FP8_STORE, "decode", self._layout_obstacle)
        self._choose(seams.INDEXER_FRONT, "indexer", self._front_obstacle)
        self._choose(seams.GRAPH_FRONT, "indexer", self._graph_front_obstacle)
        self._choose(seams.TOPK_PREFILL, "indexer", self._topk_obstacle)
        self._choose(seams.TOPK_DECODE, "indexer", self._topk_obstacle)
        self._choose(seams.OVERLAP, "indexer", self._overlap_obstacle)
        if backend.speculative_num_draft_tokens and not self.is_draft:
            self._choose(seams.PAIRED_SCORES, "indexer", self._pairs_obstacle)
        if deterministic:
            self._require_invariance()

    def runs(self, feature: Feature) -> bool:
        return feature in self._obstacles and self._obstacles[feature] is None

    def reports(self) -> list[Report]:
        reports = [
            Report.left(feature.name, reason) if reason else Report.running(feature.name)
            for feature, reason in self._obstacles.items()
        ]
        if self.deterministic:
            reports.append(Report.running("deterministic inference"))
        elif self.runs(seams.TOPK_DECODE):
            larger = f"top-k in decode above {routes.MOST_TOPK_DECODE_ROWS} rows"
            reports.append(Report.left(larger, "stock's is faster"))
        return reports

    def _choose(self, feature: Feature, part: str, obstacle: Callable[[], str | None]) -> None:
        if part not in self._parts and not self.deterministic:
            self._obstacles[feature] = f"NSA_PLUGIN_FAST does not list {part}"
            return
        feature.require(DETERMINISTIC if self.deterministic else "NSA_PLUGIN_FAST")
        self._obstacles[feature] = self._shared_obstacle() or obstacle()

    def _require_invariance(self) -> None:
        causes = [
            f"{feature.name} cannot run ({self._obstacles[feature]})"
            for feature in _NEEDED_FOR_DETERMINISM
            if not self.runs(feature)
        ]
        if not self.runs(seams.INDEXER_FRONT) and not self._is_fused_by_stock():
            causes.append(f"the indexer is stock's ({self._obstacles[seams.INDEXER_FRONT]})")
        if any(map(compat.quantises_whole_batches, self.layers)):
            causes.append("kv_b_proj has one FP8 scale, so attention's input is scaled by batch")
        if causes:
            refuse_determinism(causes[0])

    def _shared_obstacle(self) -> str | None:
        if not is_hopper(self._backend.req_to_token.device):
            return "the kernels are for Hopper GPUs"
        if self._runner.model_config.dtype != torch.bfloat16:
            return f"the model runs in {self._runner.model_config.dtype}"
        if is_dsa_enable_prefill_cp():
            return "context parallelism"
        if self._backend.hisparse_coordinator is not None:
            return "HiSparse"
        return None if self.layers else "the model's attention is not DeepSeek's"

    def _layout_obstacle(self) -> str | None:
        backend = self._backend
        if (backend.kv_lora_rank, backend.qk_rope_head_dim) != (layout.LATENT, layout.ROPE):
            return f"a latent of {backend.kv_lora_rank} + {backend.qk_rope_head_dim} channels"
        if self.rank.kv == "bf16" and backend.token_to_kv_pool.dtype != torch.bfloat16:
            return "the cache has FP8 rows without scales"
        if "trtllm" in (backend.dsa_prefill_impl, backend.dsa_decode_impl):
            return "the model prepares its queries for trtllm"
        if any(getattr(layer, "learnable_sink_param", None) is not None for layer in self.layers):
            return "attention sinks"
        return None

    def _gathered_obstacle(self) -> str | None:
        heads, kv = self.rank.heads, self.rank.kv
        if heads > routes.MOST_GATHERED_HEADS[kv] and not self.deterministic:
            return f"stock is faster at {heads} heads a rank with {kv} KV"
        return self._layout_obstacle()

    def _masked_obstacle(self) -> str | None:
        rank = self.rank
        if self.deterministic:
            return "deterministic inference takes one kernel for every batch"
        if self.is_draft:
            return "it reuses its prefill's selection as slots"
        if not 1 < rank.heads <= routes.MOST_MASKED_HEADS:
            return f"stock is faster at {rank.heads} heads a rank"
        if (rank.key_width, rank.value_width) not in KEYS_PER_TILE:
            return f"heads of {rank.key_width} and {rank.value_width} channels"
        if not self._backend.use_fused_topk:
            return "unfused top-k"
        if self._flags.pp_size > 1 and compat.shares_indices(self._runner.model_config):
            return "pipeline stages do not pass on a shared index in multi-head form"
        if self._flags.enable_two_batch_overlap:
            return "two-batch overlap"
        return self._layout_obstacle()

    def _is_fused_by_stock(self) -> bool:
        return any(type(i) is Indexer and i.use_dsa_indexer_fusion for i in self.indexers)

    def _has_lora(self) -> bool:
        return bool(self._flags.enable_lora or self._flags.lora_paths)

    def _front_obstacle(self) -> str | None:
        if self._is_fused_by_stock():
            return "stock's is fused already for this model"
        known = (type(i) in (Indexer, FusedIndexer) and _is_v32s(i) for i in self.indexers)
        is_known = self.indexers and all(known)
        return self._key_store_obstacle() if is_known else "it is not DeepSeek-V3.2's"

    def _graph_front_obstacle(self) -> str | None:
        if not self.runs(seams.INDEXER_FRONT) and not self._is_fused_by_stock():
            return "the front is not fused"
        if flags.has_dp_attention(self._flags):
            return "data-parallel ranks pad their batches"
        return self._key_store_obstacle()

    def _key_store_obstacle(self) -> str | None:
        """Name what would add a step to projecting and storing the index keys."""
        if self._has_lora():
            return "LoRA"
        is_split = hasattr(self._backend.token_to_kv_pool, "_is_layer_owned")
        return "the cache is split by layer" if is_split else None

    def _overlap_obstacle(self) -> str | None:
        if not self.runs(seams.GATHERED_DECODE):
            return "decode attention is stock's"
        if not self._backend.use_fused_topk:
            return "unfused top-k"
        if self._flags.enable_two_batch_overlap:
            return "two-batch overlap"
        if self._flags.enable_torch_compile:
            return "torch.compile"
        if self._has_lora():
            return "LoRA"
        return None if self.indexers else "the model has no indexer of DeepSeek's"

    def _pairs_obstacle(self) -> str | None:
        if self._backend.speculative_num_draft_tokens % 2:
            return "an odd number of draft tokens"
        return "two-batch overlap" if self._flags.enable_two_batch_overlap else None

    def _topk_obstacle(self) -> str | None:
        top_k = self._backend.dsa_index_topk
        return f"index_topk is {top_k}, above {MOST_K}" if top_k > MOST_K else None


def _is_v32s(indexer: Indexer) -> bool:
    return (
        (indexer.head_dim, indexer.rope_head_dim, indexer.scale_fmt) == (128, 64, "ue8m0")
        and indexer.rotary_emb.is_neox_style
        and indexer._indexer_cos_sin_cache.dtype == torch.float32
        and getattr(indexer.k_norm, "bias", None) is not None
        and indexer.k_norm.weight.dtype == torch.float32
    )

"""Which fast kernels a worker gets, given the operator's wishes, the model and the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.masked import KEYS_PER_TILE
from nsa_plugin.kernels.attention.store import store_fp8_kv
from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.select.topk import MOST_K
from nsa_plugin.serving.adapter import DETERMINISTIC, refuse_determinism
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.dsa import routes, seams
from nsa_plugin.serving.dsa.fast_backend import Kernels, PluginFastBackend
from nsa_plugin.serving.dsa.indexer import FusedIndexer
from nsa_plugin.serving.dsa.spot_checks import SpotChecks
from nsa_plugin.serving.dsa.topk import keep_selection
from nsa_plugin.serving.dsa.warm_up import warm_up
from nsa_plugin.serving.features import Feature, Report
from nsa_plugin.serving.hooks import around
from nsa_plugin.serving.protocols import ForwardBatch, ModelRunner

if TYPE_CHECKING:
    from nsa_plugin.serving.graphs import GraphWatcher

_NEEDED_FOR_DETERMINISM = (
    seams.GATHERED_DECODE,
    seams.GATHERED_PREFILL,
    seams.TOPK_DECODE,
    seams.TOPK_PREFILL,
)


class FastPath:
    """The choice for one model, the target or the draft."""

    def __init__(
        self, backend: Any, runner: ModelRunner, parts: frozenset[str], deterministic: bool
    ) -> None:
        self._backend, self._runner = backend, runner
        self._parts, self._deterministic = parts, deterministic
        modules: list[Any] = list(runner.model.modules())
        self._layers = [module for module in modules if hasattr(module, "attn_mha")]
        self._indexers = [module for module in modules if isinstance(module, Indexer)]
        heads, key_width = backend.num_q_heads, backend.qk_nope_head_dim + backend.qk_rope_head_dim
        kv = "FP8" if backend.dsa_kv_cache_store_fp8 else "bf16"
        self._rank = routes.Rank(heads, key_width, runner.model_config.v_head_dim, kv)
        self._obstacles: dict[Feature, str | None] = {}
        self._choose(seams.MASKED_PREFILL, "prefill", self._masked_obstacle)
        self._choose(seams.GATHERED_PREFILL, "prefill", self._gathered_obstacle)
        self._choose(seams.GATHERED_DECODE, "decode", self._gathered_obstacle)
        if kv == "FP8":
            self._choose(seams.FP8_STORE, "decode", self._layout_obstacle)
        self._choose(seams.INDEXER_FRONT, "indexer", self._front_obstacle)
        self._choose(seams.TOPK_PREFILL, "indexer", self._topk_obstacle)
        self._choose(seams.TOPK_DECODE, "indexer", self._decode_topk_obstacle)
        if deterministic:
            self._require_invariance()

    def runs(self, feature: Feature) -> bool:
        return feature in self._obstacles and self._obstacles[feature] is None

    def reports(self) -> list[Report]:
        reports = [
            Report.left(feature.name, reason) if reason else Report.running(feature.name)
            for feature, reason in self._obstacles.items()
        ]
        if self._deterministic:
            reports.append(Report.running("deterministic inference"))
        return reports

    def take_over(self, steps: list[Any], watcher: GraphWatcher | None) -> None:
        """`steps` are `PluginBackend`s of this model."""
        kernels = Kernels(
            self._rank,
            gathered_decode=self.runs(seams.GATHERED_DECODE),
            gathered_prefill=self.runs(seams.GATHERED_PREFILL),
            masked_prefill=self.runs(seams.MASKED_PREFILL),
            topk_decode=self.runs(seams.TOPK_DECODE),
            topk_prefill=self.runs(seams.TOPK_PREFILL),
            deterministic=self._deterministic,
        )
        # Layers that share an index run only some of our kernels, so they are not sampled.
        selecting = [layer for layer in self._layers if not layer.skip_topk] or self._layers
        sampled = [layer.layer_id for layer in selecting]
        for step in steps:
            step.__class__ = PluginFastBackend
            step.setup_fast(kernels, watcher and SpotChecks(watcher, sampled))
        if kernels.masked_prefill:
            _hook_masked_prefill()
        if self.runs(seams.FP8_STORE):
            self._backend.token_to_kv_pool._write_mla_kv_buffer = _store
        fused = self._indexers if self.runs(seams.INDEXER_FRONT) else []
        checks = watcher and SpotChecks(watcher, sampled)
        for indexer in fused:
            indexer.__class__ = FusedIndexer
            indexer.setup(checks)
        if self._deterministic:
            for layer in self._layers:
                layer._use_min_latency_q_b_gemm = False  # it serves batches of up to 16 rows only
        index_heads = fused[0].n_heads if fused else 0
        warm_up(kernels, self.runs(seams.FP8_STORE), index_heads, self._backend.req_to_token.device)

    def _choose(self, feature: Feature, part: str, obstacle: Callable[[], str | None]) -> None:
        if part not in self._parts and not self._deterministic:
            self._obstacles[feature] = f"NSA_PLUGIN_FAST does not list {part}"
            return
        feature.require(DETERMINISTIC if self._deterministic else "NSA_PLUGIN_FAST")
        self._obstacles[feature] = self._shared_obstacle() or obstacle()

    def _require_invariance(self) -> None:
        causes = [
            f"{feature.name} cannot run ({self._obstacles[feature]})"
            for feature in _NEEDED_FOR_DETERMINISM
            if not self.runs(feature)
        ]
        if not self.runs(seams.INDEXER_FRONT) and not self._is_fused_by_stock():
            causes.append(f"the indexer is stock's ({self._obstacles[seams.INDEXER_FRONT]})")
        if any(map(compat.quantises_whole_batches, self._layers)):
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
        return None if self._layers else "the model's attention is not DeepSeek's"

    def _layout_obstacle(self) -> str | None:
        backend = self._backend
        if (backend.kv_lora_rank, backend.qk_rope_head_dim) != (layout.LATENT, layout.ROPE):
            return f"a latent of {backend.kv_lora_rank} + {backend.qk_rope_head_dim} channels"
        if self._rank.kv == "bf16" and backend.token_to_kv_pool.dtype != torch.bfloat16:
            return "the cache has FP8 rows without scales"
        if "trtllm" in (backend.dsa_prefill_impl, backend.dsa_decode_impl):
            return "the model prepares its queries for trtllm"
        if any(getattr(layer, "learnable_sink_param", None) is not None for layer in self._layers):
            return "attention sinks"
        return None

    def _gathered_obstacle(self) -> str | None:
        heads, kv = self._rank.heads, self._rank.kv
        if heads > routes.MOST_GATHERED_HEADS[kv] and not self._deterministic:
            return f"stock is faster at {heads} heads a rank with {kv} KV"
        return self._layout_obstacle()

    def _masked_obstacle(self) -> str | None:
        rank = self._rank
        if self._deterministic:
            return "deterministic inference takes one kernel for every batch"
        if self._runner.is_draft_worker:
            return "the draft reuses its prefill's selection as slots"
        if not 1 < rank.heads <= routes.MOST_MASKED_HEADS:
            return f"stock is faster at {rank.heads} heads a rank"
        if (rank.key_width, rank.value_width) not in KEYS_PER_TILE:
            return f"heads of {rank.key_width} and {rank.value_width} channels"
        if not self._backend.use_fused_topk:
            return "unfused top-k"
        if self._runner.server_args.pp_size > 1 and compat.shares_indices(
            self._runner.model_config
        ):
            return "pipeline stages do not pass on a shared index in multi-head form"
        if self._runner.server_args.enable_two_batch_overlap:
            return "two-batch overlap"
        return self._layout_obstacle()

    def _is_fused_by_stock(self) -> bool:
        return any(type(i) is Indexer and i.use_dsa_indexer_fusion for i in self._indexers)

    def _front_obstacle(self) -> str | None:
        if self._is_fused_by_stock():
            return "stock's is fused already for this model"
        if self._runner.server_args.enable_lora or self._runner.server_args.lora_paths:
            return "LoRA"
        if hasattr(self._backend.token_to_kv_pool, "_is_layer_owned"):
            return "the cache is split by layer"
        known = (type(i) in (Indexer, FusedIndexer) and _is_v32s(i) for i in self._indexers)
        return None if self._indexers and all(known) else "it is not DeepSeek-V3.2's"

    def _topk_obstacle(self) -> str | None:
        top_k = self._backend.dsa_index_topk
        return f"index_topk is {top_k}, above {MOST_K}" if top_k > MOST_K else None

    def _decode_topk_obstacle(self) -> str | None:
        return self._topk_obstacle() if self._deterministic else "stock's is a little faster"


def _is_v32s(indexer: Indexer) -> bool:
    return (
        (indexer.head_dim, indexer.rope_head_dim, indexer.scale_fmt) == (128, 64, "ue8m0")
        and indexer.rotary_emb.is_neox_style
        and indexer._indexer_cos_sin_cache.dtype == torch.float32
        and getattr(indexer.k_norm, "bias", None) is not None
        and indexer.k_norm.weight.dtype == torch.float32
    )


def _store(
    cache: torch.Tensor, slots: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor
) -> None:
    # Slot 0 takes the padding rows, whose values may be NaN, and stock's kernels may read it.
    parts = (k_nope.flatten(1), k_rope.flatten(1))
    store_fp8_kv(*parts, cache.flatten(1), slots.contiguous(), first_slot=1)


@functools.cache
def _hook_masked_prefill() -> None:
    around(seams.PREFILL_TOPK, keep_selection)
    # A prefill graph forces the absorbed form, and asks no backend whether it should run.
    around(seams.PREFILL_GRAPH_CHOICE, _unless_masked)


def _unless_masked(can_run: Callable[[Any, ForwardBatch], bool], graphs: Any, batch: Any) -> bool:
    """Data-parallel ranks have already agreed on the graph, so none of them may decline it."""
    backend = graphs.model_runner.attn_backend
    declines = (
        isinstance(backend, PluginFastBackend)
        and batch.global_num_tokens_cpu is None
        and len(batch.input_ids) > routes.MOST_GRAPH_TOKENS
        and backend.prefers_masked(batch)
    )
    return not declines and can_run(graphs, batch)

"""Where stock keeps the classes of its "dsa" backend, and how they differ by release."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.serving.dsa.protocols import Backend
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.factories import DraftMethod, RegistryEntry
from nsa_plugin.serving.stock.protocols import ModelConfig
from nsa_plugin.serving.stock.seam import calls, reads

if TYPE_CHECKING:
    from nsa_plugin.metadata import TopkLimits

MODULE = "sglang.srt.layers.attention.dsa_backend"
BACKEND = f"{MODULE}.DeepseekSparseAttnBackend"
DRAFT_BACKEND = f"{MODULE}.DeepseekSparseAttnMultiStepBackend"
METADATA = f"{MODULE}.DSAMetadata"
INDEXER_MODULE = "sglang.srt.layers.attention.dsa.dsa_indexer"
INDEXER = f"{INDEXER_MODULE}.Indexer"
LAYER = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"

BACKEND_NAMES = ("dsa", "nsa")
FACTORIES = tuple(map(RegistryEntry, BACKEND_NAMES))
DRAFT_FACTORIES = DraftMethod.pair("dsa")
_MODELS = "sglang.srt.configs.model_config"
IS_DSA = calls(f"{_MODELS}.is_deepseek_dsa", "config", "It recognises the family's models.")
SKIPS_TOPK = calls(
    f"{_MODELS}.dsa_layer_skips_topk", "config, layer_id", "It says which layers share an index."
)
BACKEND_CLASS = reads(BACKEND, "Our backend extends it.")
DRAFT_BACKEND_CLASS = reads(DRAFT_BACKEND, "It holds a backend for each draft step.")
INDEXER_CLASS = reads(INDEXER, "It is DeepSeek's indexer, which some of our features extend.")
TOPK_FORMS = reads(
    "sglang.srt.layers.attention.dsa.dsa_topk_backend.TopkTransformMethod",
    "It says whether a selection names slots, or rows of a batch's keys.",
)
STORE_TOKENS = calls(
    f"{LAYER}._set_mla_kv_buffer",
    "latent_cache, kv_a, k_pe, forward_batch",
    "It stores a batch's tokens where we attend without stock's backend.",
)
PREFILL_CP = calls(
    "sglang.srt.layers.attention.dsa.utils.is_dsa_enable_prefill_cp",
    "",
    "It says whether context parallelism is on.",
)
PLAN_IS_WRITTEN = calls(
    "sglang.kernels.ops.attention.dsv4.topk.topk_v2_plan_is_written",
    "...",
    "It says which batches have a plan for top-k.",
    optional=True,
)

FIELD_NAMES = {
    "cache_seqlens": "cache_seqlens_int32",
    "cu_seqlens_k": "cu_seqlens_k",
    "seqlens_expanded": "dsa_seqlens_expanded",
    "sparse_seqlens": "dsa_cache_seqlens_int32",
    "sparse_cu_seqlens_k": "dsa_cu_seqlens_k",
    "page_table": "real_page_table",
    "token_table": "page_table_1",
    "indexer_schedule": "paged_mqa_schedule_metadata",
    "topk_plan": "topk_v2_plan",
}
"""`Metadata`'s fields as `DSAMetadata` names them."""

_RETUNED_THRESHOLD, _RETUNED_ROWS = 98304, 45
"""The one limit of the top-k planner on which releases differ, and its lower value."""


def topk_limits(backend: Backend) -> TopkLimits:
    """Return the top-k planner's limits, asking it about the one on which releases differ."""
    from nsa_plugin.metadata import TOPK_LIMITS

    lengths = backend.req_to_token.new_full((_RETUNED_ROWS + 1,), _RETUNED_THRESHOLD + 1)
    plan = backend._build_topk_v2_plan(lengths)
    if plan is None or int(plan[0, 0]) == _RETUNED_THRESHOLD:
        return TOPK_LIMITS
    return tuple((dict(TOPK_LIMITS) | {_RETUNED_THRESHOLD: _RETUNED_ROWS}).items())


@functools.cache
def uses_topk_plan(rows: int, device: torch.device) -> bool:
    """Later planners neither write nor read the plan of a small or very large batch."""
    if device.type != "cuda" or not PLAN_IS_WRITTEN.exists():
        return True
    return PLAN_IS_WRITTEN(torch.ones(rows, dtype=torch.int32, device=device))


def page_size(backend: Backend) -> int:
    return getattr(backend, "physical_page_size", None) or backend.real_page_size


def length_offset(backend: Backend) -> int:
    """Return the tokens that a draft step adds to every length, if it attends to its chain."""
    return getattr(backend, "draft_decode_len", 0)


def current_backend() -> Any:
    """A model with linear attention has its sparse layers' backend inside a hybrid one."""
    backend = context.ATTENTION_BACKEND()
    return getattr(backend, "full_attn_backend", backend)


def foreign_layout(backend: Backend) -> str | None:
    """Name the feature, if any, under which a DSA backend's metadata is not what we build."""
    runner_ids = getattr(backend, "runner_ids", None)
    features = {
        "ROCm": torch.version.hip is not None,
        "decode context parallelism": (
            max(getattr(backend, "dcp_size", 1), getattr(backend, "attn_dcp_size", 1)) > 1
            or getattr(backend, "dsa_shards_index_k", False)
        ),
        "a sharded KV cache": getattr(backend, "_kv_shard_pool", None) is not None,
        "translated KV page ids": runner_ids is not None and runner_ids.reads_are_translated,
    }
    return next((name for name, present in features.items() if present), None)


def has_sinks(model: ModelConfig) -> bool:
    """Whether each head has a learned logit that joins its softmax's denominator, as Hy4's do."""
    return bool(getattr(model.hf_text_config, "learnable_sink", False))


def shares_indices(model: ModelConfig) -> bool:
    """Whether any layer, in any pipeline stage, reuses the selection of the one before it."""
    config = model.hf_config
    skips = (SKIPS_TOPK(config, layer) for layer in range(config.num_hidden_layers))
    return getattr(config, "cli_factor", 1) not in (None, 1) or any(skips)


def quantises_whole_batches(attention: torch.nn.Module) -> bool:
    """Whether a layer absorbs its queries by an FP8 product with one scale for the batch."""
    weight = getattr(attention, "w_kc", None)
    return weight is not None and weight.itemsize == 1 and not attention.use_deep_gemm_bmm

"""Where stock keeps its classes for DeepSeek-V4, and what its compressor can be asked for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from nsa_plugin.serving.stock.factories import DraftMethod, RegistryEntry
from nsa_plugin.serving.stock.seam import calls, reads

MODULE = "sglang.srt.layers.attention.deepseek_v4_backend"
BACKEND = f"{MODULE}.DeepseekV4AttnBackend"
DRAFT_BACKEND = f"{MODULE}.DeepseekV4MultiStepBackend"
INDEXER_MODULE = "sglang.srt.layers.attention.dsv4.indexer"
INDEXER = f"{INDEXER_MODULE}.C4Indexer"
MODEL_MODULE = "sglang.srt.models.deepseek_v4"
POOL = "sglang.srt.mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool"

BACKEND_NAMES = ("dsv4",)
FACTORIES = tuple(map(RegistryEntry, BACKEND_NAMES))
DRAFT_FACTORIES = DraftMethod.pair("dsv4")
IS_V4 = calls(
    "sglang.srt.configs.model_config.is_deepseek_v4", "config", "It recognises the family's models."
)
BACKEND_CLASS = reads(BACKEND, "Our backend extends it.")
DRAFT_BACKEND_CLASS = reads(DRAFT_BACKEND, "It holds a backend for each draft step.")
LAYER_CLASS = reads("sglang.srt.layers.radix_attention.RadixAttention", "It marks a layer.")
INDEXER_CLASS = reads(INDEXER, "It marks a layer that selects.")
V41_FORM: dict[str, Any] = {"since": "1.0.1", "differs_before": True}
"""Options for the seams of V4.1's selection and metadata, which earlier releases were reshaping."""
ATTENTION_LAYER_CLASS = reads(f"{MODEL_MODULE}.MQALayer", "It may have an indexer.", **V41_FORM)
RAGGED_VERIFY = calls(
    "sglang.srt.speculative.ragged_verify.ragged_verify_compact_enabled",
    "",
    "It says whether requests may verify different numbers of tokens.",
)
_KEEPS_ALL_DRAFTS = reads(
    "sglang.srt.mem_cache.deepseek_v4_memory_pool.get_compress_state_write_pad",
    "Releases that have it keep every draft token in the compressor's state.",
    since="0.5.18",
)


class DraftLimit(NamedTuple):
    tokens: int
    reason: str


def draft_limit() -> DraftLimit:
    """Return the most draft tokens that the compressor's state allows."""
    if not _KEEPS_ALL_DRAFTS.is_too_new():
        return DraftLimit(
            9, "a deeper draft overwrites tokens that the same step reads from the 16-slot ring"
        )
    return DraftLimit(
        4, "its planner keeps only the last 4 draft tokens, so a rollback would lose state"
    )


def foreign_store(call: Mapping[str, object]) -> str | None:
    """Name the cache format, if any, that a V4 compressor call needs and we do not write."""
    layout = getattr(call.get("kv_layout"), "value", "v4")
    formats = {
        "the FP4 indexer cache": call.get("use_fp4_indexer"),
        "the bf16 cache": call.get("bf16_store"),
        "the two-buffer FP8 cache": call.get("fp8_2buff"),
        f"the {layout} cache layout": layout != "v4",
    }
    return next((name for name, needed in formats.items() if needed), None)


def has_rings(pool: object) -> bool:
    """Whether each request keeps its window apart, as under V4.1's encoder replay."""
    return getattr(pool, "request_window", None) is not None

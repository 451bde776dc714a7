"""Where stock keeps its classes for DeepSeek-V4, and what its compressor can be asked for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

MODULE = "sglang.srt.layers.attention.deepseek_v4_backend"
BACKEND = f"{MODULE}.DeepseekV4AttnBackend"
INDEXER_MODULE = "sglang.srt.layers.attention.dsv4.indexer"
INDEXER = f"{INDEXER_MODULE}.C4Indexer"
MODEL_MODULE = "sglang.srt.models.deepseek_v4"
POOL = "sglang.srt.mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool"


class DraftLimit(NamedTuple):
    tokens: int
    reason: str


def draft_limit() -> DraftLimit:
    """Return the most draft tokens that the compressor's state allows."""
    from sglang.srt.mem_cache import deepseek_v4_memory_pool as pool

    if hasattr(pool, "get_compress_state_write_pad"):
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

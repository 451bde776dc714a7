"""Our buffers as SGLang's metadata, which its attention, indexer and compressor read."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.metadata.v4_buffers import PAGE_SIZE, WindowLayout, WindowMetadata
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock.seam import calls, reads
from nsa_plugin.serving.v4.stock import MODULE

_REASON = "We make one over our own buffers."
_TABLES = reads(f"{MODULE}.DSV4AttnMetadata", _REASON)
_METADATA = reads(f"{MODULE}.DSV4Metadata", _REASON)
_DECODE_PLAN = reads("sglang.kernels.ops.attention.dsv4.CompressorDecodePlan", _REASON)
_PREFILL_PLAN = reads("sglang.kernels.ops.attention.dsv4.CompressorPrefillPlan", _REASON)
NEW_SCHEDULE = calls(f"{MODULE}._create_flashmla_metadata", "", "Stock's attention fills it in.")
SEAMS = (_TABLES, _METADATA, _DECODE_PLAN, _PREFILL_PLAN, NEW_SCHEDULE)
FIELD_NAMES = {
    "lengths": "seq_lens_casual",
    "positions": "positions_casual",
    "window_lengths": "swa_topk_lengths",
    "window_slots": "swa_page_indices",
    "page_table": "page_table",
    "c4_counts": "c4_topk_lengths_raw",
    "c4_lengths": "c4_topk_lengths_clamp1",
    "c4_out": "c4_out_loc",
    "c128_lengths": "c128_topk_lengths_clamp1",
    "c128_slots": "c128_page_indices",
    "c128_out": "c128_out_loc",
}
"""`WindowMetadata`'s fields as the constructor of `DSV4AttnMetadata` names them."""


def layout_of(backend: Any, mode: Mode, width: int, steps: int) -> WindowLayout:
    """Only the indexer reads the page table. So a draft, which has none, gets one column."""
    pool = backend.token_to_kv_pool
    return WindowLayout(
        mode,
        width,
        steps,
        pages=cdiv(backend.req_to_token.shape[1], PAGE_SIZE) if backend.present_ratios else 1,
        index_topk=backend.index_topk,
        c4_ring=pool.get_ring_size(4) if backend.has_c4 else 0,
        c128_ring=pool.get_ring_size(128) if backend.has_c128 else 0,
        window_page_size=pool.swa_page_size,
    )


def as_stock(backend: Any, ours: WindowMetadata, step: int, out_cache_loc: torch.Tensor) -> Any:
    """Return a `DSV4Metadata` over our very tensors, so far without the indexer's schedules.

    FlashMLA's schedules start empty, and cost a launch only if stock's attention runs.
    """
    core = _TABLES(
        page_size=PAGE_SIZE,
        cuda_int32_kwargs=backend.cuda_int32_kwargs,
        index_topk=backend.index_topk,
        present_ratios=backend.present_ratios,
        raw_out_loc=out_cache_loc[step :: ours.layout.steps],
        swa_out_cache_loc=ours.window_out[:, step],
        **{theirs: getattr(ours, name) for name, theirs in FIELD_NAMES.items()},
    )
    core.c4_sparse_topk_lengths, core.c4_sparse_page_indices = ours.c4_selected, ours.c4_slots
    core.c0_flashmla_metadata = NEW_SCHEDULE()
    core.c4_flashmla_metadata = NEW_SCHEDULE() if backend.has_c4 else None
    core.c128_flashmla_metadata = NEW_SCHEDULE() if backend.has_c128 else None
    return _METADATA(
        core,
        indexer_metadata=None,
        c4_compress_metadata=_plan(4, ours.c4_groups, ours.c4_writes),
        c128_compress_metadata=_plan(128, ours.c128_groups, ours.c128_writes),
    )


def _plan(ratio: int, groups: torch.Tensor | None, writes: torch.Tensor | None) -> object:
    if groups is None:
        return None
    if writes is None:
        return _DECODE_PLAN(ratio, groups.view(torch.uint8))
    return _PREFILL_PLAN(ratio, groups.view(torch.uint8), writes.view(torch.uint8))

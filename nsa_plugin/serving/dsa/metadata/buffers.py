"""SGLang's graph metadata in our terms, and the libraries' own schedules for it."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

import torch

from nsa_plugin.metadata import Metadata, Mode
from nsa_plugin.serving.dsa.protocols import Backend, StockMetadata
from nsa_plugin.serving.dsa.stock import FIELD_NAMES, uses_topk_plan
from nsa_plugin.serving.stock.batches import forward_mode_of


def as_metadata(theirs: StockMetadata, mode: Mode) -> Metadata:
    """Return a `Metadata` over the very tensors of a `DSAMetadata`."""
    buffers = {ours: getattr(theirs, field) for ours, field in FIELD_NAMES.items()}
    plan = buffers["topk_plan"]
    if plan is not None and not uses_topk_plan(len(plan) - 1, plan.device):
        buffers["topk_plan"] = None
    if theirs.flashmla_metadata is not None:
        buffers["flashmla_metadata"] = theirs.flashmla_metadata.flashmla_metadata
        buffers["flashmla_num_splits"] = theirs.flashmla_metadata.num_splits
    width = len(buffers["seqlens_expanded"]) // max(len(buffers["cache_seqlens"]), 1)
    return Metadata(mode, theirs.page_size, max(width, 1), **buffers)


def indexer_lengths(backend: Backend, lengths: Metadata) -> torch.Tensor:
    """Return the lengths in the shape that stock gives DeepGEMM on this GPU."""
    return backend._build_paged_mqa_schedule_2d_ctx_lens(
        forward_mode_of(lengths.mode),
        lengths.cache_seqlens,
        lengths.seqlens_expanded,
        lengths.batch_size,
    )


def library_schedules(
    backend: Backend, lengths: Metadata, names: Collection[str]
) -> dict[str, torch.Tensor]:
    """Ask DeepGEMM, SGLang and FlashMLA for those of their schedules that are in `names`."""
    fresh = {}
    if "indexer_schedule" in names:
        holder = SimpleNamespace(paged_mqa_schedule_metadata=None)
        backend._refresh_paged_mqa_schedule_metadata(holder, indexer_lengths(backend, lengths))
        fresh["indexer_schedule"] = holder.paged_mqa_schedule_metadata
    if "topk_plan" in names:
        plan = backend._build_topk_v2_plan(lengths.seqlens_expanded)
        assert plan is not None, "a backend whose metadata has a plan also has a planner"
        fresh["topk_plan"] = plan
    if "flashmla_metadata" in names or "flashmla_num_splits" in names:
        both = backend._compute_flashmla_metadata(cache_seqlens=lengths.sparse_seqlens, seq_len_q=1)
        fresh["flashmla_metadata"] = both.flashmla_metadata
        fresh["flashmla_num_splits"] = both.num_splits
    return fresh

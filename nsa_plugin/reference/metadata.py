"""Replay metadata as individual torch copies, one field at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.metadata import MAX_LENGTH, TABLES, TOPK_LIMITS, Metadata, Mode, TopkLimits


def request_slots(
    req_to_token: torch.Tensor, req_pool_indices: torch.Tensor, every: int
) -> torch.Tensor:
    """Return each request's slot at every `every`-th token; zeros for a row that does not exist."""
    row = req_pool_indices.long()
    exists = (row >= 0) & (row < len(req_to_token))
    return req_to_token[:, ::every][row * exists] * exists[:, None]


def build_metadata(
    out: Metadata | Sequence[Metadata],
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int = 2048,
    extend_lens: torch.Tensor | None = None,
    *,
    length_offset: int = 0,
    topk_limits: TopkLimits = TOPK_LIMITS,
) -> None:
    """Write lengths, offsets and the tables' live entries, and the schedules but FlashMLA's."""
    for item in [out] if isinstance(out, Metadata) else out:
        cache = seq_lens.clamp(0, MAX_LENGTH).int() + length_offset
        if item.mode is Mode.TARGET_VERIFY:
            cache = cache + item.draft_tokens
        width = item.rows_per_request
        counts = torch.full_like(cache, width)
        if extend_lens is not None:
            counts = extend_lens.clamp(0, width).int()

        row = torch.arange(item.rows, device=cache.device)
        ends = counts.cumsum(0)
        owner = torch.searchsorted(ends, row, right=True)
        used = owner < item.batch_size
        owner = owner * used
        lengths = (cache[owner] - (ends[owner] - 1 - row)).clamp(min=0) * used
        sparse = lengths.clamp(max=index_topk)

        item.cache_seqlens.copy_(cache)
        item.cu_seqlens_k.copy_(torch.nn.functional.pad(cache.cumsum(0), (1, 0)))
        item.seqlens_expanded.copy_(lengths)
        item.sparse_seqlens.copy_(sparse)
        item.sparse_cu_seqlens_k.copy_(torch.nn.functional.pad(sparse.cumsum(0), (1, 0)))
        for table, every in ((item.page_table, item.page_size), (item.token_table, 1)):
            if table is not None:
                entries = request_slots(req_to_token, req_pool_indices[owner], every) // every
                first_token = torch.arange(entries.shape[1], device=cache.device) * every
                live = first_token < (cache[owner] * used)[:, None]
                columns = table[:, : entries.shape[1]]
                columns.copy_(torch.where(live, entries, columns))
        for name, entries in schedules(item, lengths, topk_limits).items():
            getattr(item, name)[: len(entries)] = entries


def schedules(
    metadata: Metadata, lengths: torch.Tensor, topk_limits: TopkLimits
) -> dict[str, torch.Tensor]:
    """Return the defined entries of each schedule that `metadata` has, but FlashMLA's."""
    found = {}
    if metadata.indexer_schedule is not None:
        workers = len(metadata.indexer_schedule) - 1
        found["indexer_schedule"] = indexer_schedule(lengths.tolist(), workers)
    if metadata.topk_plan is not None:
        found["topk_plan"] = topk_plan(lengths.tolist(), topk_limits)
    return {name: lengths.new_tensor(entries) for name, entries in found.items()}


def copy_metadata(src: Metadata, out: Metadata | Sequence[Metadata]) -> None:
    """Copy every buffer, but of the tables only the entries within each row's request."""
    tokens = _cache_length_by_row(src)[:, None]
    for item in [out] if isinstance(out, Metadata) else out:
        for name, buffer in item.buffers().items():
            values = getattr(src, name)
            if name in TABLES:
                every = src.page_size if name == "page_table" else 1
                first_token = torch.arange(buffer.shape[1], device=buffer.device) * every
                values = torch.where(first_token < tokens, values, buffer)
            buffer.copy_(values)


def _cache_length_by_row(metadata: Metadata) -> torch.Tensor:
    width, lengths = metadata.rows_per_request, metadata.seqlens_expanded.tolist()
    if metadata.mode is not Mode.DRAFT_EXTEND or not lengths or lengths[-1]:
        return metadata.cache_seqlens.repeat_interleave(width)
    ends = []
    for row, end in enumerate(lengths):
        for later in lengths[row + 1 : row + width]:
            if later != end + 1 and (later or end):
                break
            end = later
        ends.append(end)
    return metadata.cache_seqlens.new_tensor(ends)


def indexer_schedule(lengths: Sequence[int], workers: int) -> list[tuple[int, int]]:
    """Deal out 256-token segments in order; the last workers get one more than the first."""
    segments = [(row, k) for row, length in enumerate(lengths) for k in range(cdiv(length, 256))]
    each, extra = divmod(len(segments), workers)
    schedule, dealt = [], 0
    for worker in range(workers + 1):
        schedule.append(segments[dealt] if dealt < len(segments) else (len(lengths), 0))
        dealt += each + (worker >= workers - extra)
    return schedule


def topk_plan(lengths: Sequence[int], limits: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Lower the threshold while few enough rows are longer; then list those rows."""
    chosen = limits[-1][0]
    for threshold, most in reversed(limits):
        if sum(length > threshold for length in lengths) > most:
            break
        chosen = threshold
    listed = [(row, length) for row, length in enumerate(lengths) if length > chosen]
    return [(chosen, len(listed)), *listed]

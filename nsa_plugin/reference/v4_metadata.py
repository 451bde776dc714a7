"""The replay metadata of DeepSeek-V4 and V4.1 in plain torch, one field at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nsa_plugin.kernels.metadata.v4_buffers import (
    LOW_RATIOS,
    PAGE_SIZE,
    SLOT_BLOCK,
    WINDOW,
    WindowBatch,
    WindowLayout,
    WindowMetadata,
)
from nsa_plugin.metadata import MAX_LENGTH, Mode


def cache_lengths(layout: WindowLayout, seq_lens: torch.Tensor) -> torch.Tensor:
    """Return the length of each request's last row."""
    drafts = layout.width if layout.mode is Mode.TARGET_VERIFY else 0
    return seq_lens.long().clamp(0, MAX_LENGTH) + drafts


def pool_rows(batch: WindowBatch) -> torch.Tensor:
    rows = batch.req_pool_indices.long()
    return rows * ((rows >= 0) & (rows < len(batch.req_to_token)))


def slots_at(batch: WindowBatch, positions: torch.Tensor) -> torch.Tensor:
    """Return the slots of `positions`, which has a row for each request or one for all."""
    inside = (positions >= 0) & (positions < batch.req_to_token.shape[1])
    slots = batch.req_to_token[pool_rows(batch)[:, None], positions * inside]
    return slots.long().clamp(min=0) * inside


def in_window_cache(batch: WindowBatch, slots: torch.Tensor) -> torch.Tensor:
    inside = (slots >= 0) & (slots < len(batch.full_to_window))
    return torch.where(inside, batch.full_to_window[slots * inside], -1)


def build_window_metadata(out: WindowMetadata, batch: WindowBatch) -> None:
    layout, device = out.layout, out.lengths.device
    number = torch.arange(len(out.lengths), device=device)
    request = number // layout.width
    cache = cache_lengths(layout, batch.seq_lens)[request]
    lengths = cache - (layout.width - 1) + number % layout.width
    rows = batch._replace(req_pool_indices=batch.req_pool_indices[request])

    recent = lengths[:, None] - 1 - torch.arange(WINDOW, device=device)
    column = torch.arange(layout.pages, device=device)[None]
    pages = slots_at(rows, column * PAGE_SIZE) // PAGE_SIZE
    values = {
        "lengths": lengths,
        "positions": lengths - 1,
        "window_lengths": lengths.clamp(max=WINDOW),
        "window_slots": in_window_cache(rows, slots_at(rows, recent)).masked_fill(recent < 0, -1),
        "window_out": in_window_cache(rows, batch.out_cache_loc).view(-1, layout.steps),
        "page_table": torch.where(column * PAGE_SIZE < cache[:, None], pages, out.page_table),
    }
    if out.c4_slots is not None:
        counts = lengths // 4
        values |= {
            "c4_counts": counts,
            "c4_lengths": counts.clamp(min=1),
            "c4_selected": counts.clamp(1, layout.index_topk),
            "c4_slots": torch.full_like(out.c4_slots, -1),
            **_plan(4, layout, rows, lengths),
        }
    if out.c128_slots is not None:
        counts = lengths[:, None] // 128
        group = torch.arange(out.c128_slots.shape[1], device=device)
        slots = torch.stack([2 * pages, 2 * pages + 1], 2).flatten(1)
        slots = torch.nn.functional.pad(slots, (0, len(group) - slots.shape[1]), value=-1)
        is_read = group - group % SLOT_BLOCK < counts.clamp(min=1)
        values |= {
            "c128_lengths": counts.clamp(min=1)[:, 0],
            "c128_slots": slots.masked_fill(group >= counts, -1).where(is_read, out.c128_slots),
            **_plan(128, layout, rows, lengths),
        }
    if layout.index_page_size:
        values |= {"requests": request, "pool_rows": pool_rows(rows), "long_positions": lengths - 1}
        for ratio in LOW_RATIOS:
            counts, closed = lengths // ratio, rows.out_cache_loc.clamp(min=0) // ratio
            values |= {
                f"c{ratio}_counts": counts,
                f"c{ratio}_lengths": counts.clamp(min=1),
                f"c{ratio}_selected": counts.clamp(1, layout.index_topk),
                f"c{ratio}_slots": torch.full_like(counts, -1)[:, None],
                f"c{ratio}_out": closed.where(lengths % ratio == 0, -1),
                f"c{ratio}_pages": _index_pages(ratio, out, batch),
            }
    for name, buffer in out.buffers().items():
        buffer.copy_(values[name])


def _index_pages(ratio: int, out: WindowMetadata, batch: WindowBatch) -> torch.Tensor:
    before, tokens = getattr(out, f"c{ratio}_pages"), ratio * out.layout.index_page_size
    first_token = torch.arange(before.shape[1], device=before.device)[None] * tokens
    in_page = first_token % PAGE_SIZE
    first_slot = slots_at(batch, first_token - in_page) // PAGE_SIZE * PAGE_SIZE + in_page
    is_live = first_token - in_page < cache_lengths(out.layout, batch.seq_lens)[:, None]
    return torch.where(is_live, first_slot // tokens, before)


def _plan(
    ratio: int, layout: WindowLayout, rows: WindowBatch, lengths: torch.Tensor
) -> dict[str, torch.Tensor]:
    positions = torch.stack([lengths - 1 - ratio, lengths - 1], 1).clamp(min=0)
    if ratio == 4:
        slots = in_window_cache(rows, slots_at(rows, positions)).clamp(min=0)
        state = slots // layout.window_page_size * layout.c4_ring + slots % layout.c4_ring
    else:
        state = pool_rows(rows)[:, None] * layout.c128_ring + positions % layout.c128_ring
    closes = lengths % ratio == 0
    plan = {"out": rows.out_cache_loc.clamp(min=0) // ratio * closes}
    if layout.mode is Mode.DECODE:
        plan["groups"] = torch.column_stack([lengths, state[:, 1], state // ratio])
    else:
        number = torch.arange(len(lengths), device=lengths.device)
        pooled = 8 if ratio == 4 else ratio
        from_state = (pooled - 1 - number % layout.width).clamp(min=0)
        unread = torch.column_stack([torch.full_like(number, -1), number // layout.width])
        pages = torch.where(from_state[:, None] > 0, state // ratio, unread)
        groups = torch.column_stack([lengths, number + 65536 * from_state, pages])
        padding = (torch.arange(4, device=lengths.device) == 1).long() - 1
        order = (~closes).int().argsort(stable=True)
        plan["groups"] = torch.where(closes[:, None], groups, padding)[order]
        plan["writes"] = torch.column_stack([number, state[:, 1]])
    return {f"c{ratio}_{name}": entries for name, entries in plan.items()}


def clear_rejected_drafts(
    states: Sequence[torch.Tensor],
    req_pool_indices: torch.Tensor,
    seq_lens: torch.Tensor,
    accept_lens: torch.Tensor,
    draft_tokens: int,
    ring_size: int,
) -> None:
    rows, is_rejected = draft_rows(req_pool_indices, seq_lens, accept_lens, draft_tokens, ring_size)
    rings = len(states[0]) // ring_size
    has_ring = (req_pool_indices >= 0) & (req_pool_indices < rings)
    rejected = rows[is_rejected & has_ring[:, None]]
    for state in states:
        state[rejected] = empty_row(state)


def draft_rows(
    req_pool_indices: torch.Tensor,
    seq_lens: torch.Tensor,
    accept_lens: torch.Tensor,
    draft_tokens: int,
    ring_size: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the row of state of each request's drafts, and which of those are rejected."""
    nth = torch.arange(draft_tokens, device=seq_lens.device)
    positions = seq_lens.long().clamp(0, 2**31 - 1)[:, None] + nth
    rows = req_pool_indices.long()[:, None] * ring_size + positions % ring_size
    return rows, nth >= accept_lens[:, None]


def empty_row(state: torch.Tensor) -> torch.Tensor:
    row = state.new_zeros(state.shape[1])
    row[len(row) // 2 :].fill_(-torch.inf)
    return row

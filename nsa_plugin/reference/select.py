"""Page and slot gathering."""

from __future__ import annotations

import torch

_SCORES_AT_ONCE = 2**22


def selected_pages(indices: list[int], length: int, page_size: int, block_size: int) -> list[int]:
    pages: set[int] = set()
    for index in indices:
        tokens = range(length)[index * block_size : (index + 1) * block_size]
        if index >= 0 and tokens:
            pages.update(range(tokens[0] // page_size, tokens[-1] // page_size + 1))
    return sorted(pages)


def gather_kv_pages(
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    page_size: int = 64,
    block_size: int | None = None,
    *,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    pages, lens = out or (
        page_table.new_zeros(len(indices), *page_table.shape),
        page_table.new_zeros(len(indices), len(page_table)),
    )
    bounds = offsets.clamp(0, indices.shape[1]).tolist()
    lengths = seq_lens.clamp(0, page_table.shape[-1] * page_size).tolist()
    for head, row in enumerate(indices.tolist()):
        for request, length in enumerate(lengths):
            mine = row[bounds[request] : bounds[request + 1]]
            chosen = selected_pages(mine, length, page_size, block_size or page_size)
            pages[head, request, ..., : len(chosen)] = page_table[request][..., chosen]
            lens[head, request] = sum(min(page_size, length - page * page_size) for page in chosen)
    return pages, lens


def gather_kv_slots(
    page_table: torch.Tensor,
    token_indices: torch.Tensor,
    page_size: int = 64,
    *,
    table_rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    (tables, pages), tokens = page_table.shape, token_indices.long()
    # A last row and column of -1 stand for whatever the table lacks.
    padded = torch.nn.functional.pad(page_table, (0, 1, 0, 1), value=-1)
    rows = torch.arange(tables, device=tokens.device) if table_rows is None else table_rows.long()
    page = padded[rows.clamp(-1, tables)[:, None], (tokens // page_size).clamp(-1, pages)]
    slots = page.long() * page_size + tokens % page_size
    slots = slots.where((page >= 0) & (slots < 2**31), -1).int()
    return slots if out is None else out.copy_(slots)


def select_topk(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int = 64,
    table_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    usual_length: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """This does not wait for the device, so the verifier can run it between replays."""
    picked = lengths.new_full((len(scores), k), -1)
    firsts = torch.zeros_like(lengths) if starts is None else starts.clamp(min=0)
    step = _SCORES_AT_ONCE // max(scores.shape[1], 1) + 1
    for rows in (slice(first, first + step) for first in range(0, len(scores), step)):
        best = _best_positions(scores[rows], firsts[rows, None], lengths[rows, None], k)
        picked[rows, : best.shape[1]] = best
    if page_table is not None:
        picked = gather_kv_slots(page_table, picked, page_size, table_rows=table_rows)
    elif offsets is not None:
        moved = picked.long() + offsets[:, None]
        picked = moved.where((picked >= 0) & (moved >= 0) & (moved < 2**31), -1).int()
    return picked if out is None else out.copy_(picked)


def _best_positions(
    scores: torch.Tensor, firsts: torch.Tensor, lengths: torch.Tensor, k: int
) -> torch.Tensor:
    width = scores.shape[1]
    position = torch.arange(width, device=scores.device) - firsts
    is_outside = (position < 0) | (position >= lengths)
    # float64 has room behind every float32: for a score of -inf, then NaN, then what is outside.
    rank = (0 - scores.double()).nan_to_num(posinf=1e300, nan=1e301)
    columns = rank.masked_fill(is_outside, torch.inf).sort(stable=True).indices[:, :k]
    best = position.masked_fill(is_outside, width).gather(1, columns).sort().values
    return best.masked_fill(best == width, -1)

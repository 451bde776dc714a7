"""The scores of DeepSeek-V4.1's indexer, in float64."""

from __future__ import annotations

import functools

import torch


@functools.cache
def _e2m1(device: torch.device) -> torch.Tensor:
    """Return the value of each code. It is kept, since copying it would wait for the GPU."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=device)
    return torch.cat([magnitudes, -magnitudes])


def read_fp4_keys(cache: torch.Tensor, page_size: int, slots: torch.Tensor) -> torch.Tensor:
    """Return the [keys, 128] values of cached keys."""
    place = (slots.long() // page_size, slots.long() % page_size)
    packed = cache[:, : 64 * page_size].unflatten(1, (page_size, 64))[place].long()
    exponents = cache[:, 64 * page_size : 68 * page_size].unflatten(1, (page_size, 4))[place]
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1)
    values = _e2m1(cache.device)[codes]
    scales = torch.exp2(exponents.double() - 127).masked_fill(exponents == 255, torch.nan)
    return values * scales.repeat_interleave(32, 1)


def fp4_index_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    blocks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Every key that a row does not see scores -inf here, with `blocks` or without."""
    rows, width = len(q), page_table.shape[1] * page_size
    if blocks is None:
        positions = torch.arange(width, device=q.device).expand(rows, width)
    else:
        positions = (8 * blocks.long()[..., None] + torch.arange(8, device=q.device)).flatten(1)
    scores = torch.full(positions.shape, -torch.inf, dtype=torch.float64, device=q.device)
    for row, length in enumerate(lengths.tolist()):
        columns = ((positions[row] >= 0) & (positions[row] < min(length, width))).nonzero()[:, 0]
        seen = positions[row, columns]
        pages = page_table[row // (rows // len(page_table)), seen // page_size].long()
        cached = (pages >= 0) & (pages < len(cache))
        keys = read_fp4_keys(cache, page_size, (pages * page_size + seen % page_size)[cached])
        scores[row, columns[cached]] = (keys @ q[row].double().T).relu() @ weights[row].double()
    return scores

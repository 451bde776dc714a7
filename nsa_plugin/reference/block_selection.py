"""Block selection by MiniMax-M3's rule and by Qwen's, in float64.

Without `cu_rows` nothing here waits for the device, so the verifier can run it between replays.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_PRODUCTS_AT_ONCE = 2**24


def _requests(
    rows: int, cu_rows: torch.Tensor | None, requests: int
) -> Iterator[tuple[int, int, int]]:
    """Yield each request that has rows, with its first row and the row after its last."""
    if cu_rows is None:
        bounds = [rows * request // max(requests, 1) for request in range(requests + 1)]
    else:
        bounds = cu_rows.clamp(0, rows).tolist()
    for request in range(requests):
        if bounds[request] < bounds[request + 1]:
            yield request, bounds[request], bounds[request + 1]


def _table_tokens(page_table: torch.Tensor, page_size: int, token_table: bool) -> int:
    return page_table.shape[1] * (1 if token_table else page_size)


def seen_tokens(
    rows: int,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    *,
    page_size: int,
    positions: torch.Tensor | None = None,
    token_table: bool = False,
    **_: Any,
) -> torch.Tensor:
    """Return how many tokens each row sees, its own among them."""
    most = _table_tokens(page_table, page_size, token_table) if len(page_table) else 0
    seen = torch.zeros(rows, dtype=torch.int64, device=seq_lens.device)
    for request, first, end in _requests(rows, cu_rows, len(seq_lens)):
        length = seq_lens[request].long().clamp(0, most)
        if positions is None:
            seen[first:end] = length + torch.arange(first - end + 1, 1, device=seen.device)
        else:
            seen[first:end] = torch.minimum(positions[first:end], length - 1) + 1
    return seen.clamp(min=0)


def _products(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    key_tokens: int,
    *,
    page_size: int,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
    **_: Any,
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield some rows, and their [rows, heads, keys] products with the keys of whole pages."""
    page_keys = page_size // key_tokens
    if token_table:
        entries = page_table[:, ::page_size].long()
        first_slots = entries // key_tokens
    else:
        entries = page_table.long()
        first_slots = entries * page_keys
    if not entries.numel():
        return
    own_rows = torch.arange(len(seq_lens), device=q.device) if table_rows is None else table_rows
    for request, first, end in _requests(len(q), cu_rows, len(seq_lens)):
        own = own_rows[request : request + 1].long()
        listed = own.clamp(0, len(entries) - 1)
        slots = first_slots[listed].T + torch.arange(page_keys, device=q.device)
        cached = (own == listed) & (entries[listed].T >= 0) & (slots < len(keys))
        # Torch cannot index FP8 everywhere, so this moves bytes.
        found = keys[:, 0].view(torch.uint8)[(slots * cached).flatten()].view(keys.dtype)
        found = found.double().masked_fill(~cached.view(-1, 1), 0)
        step = _PRODUCTS_AT_ONCE // (len(found) * q.shape[1]) + 1
        for start in range(first, end, step):
            rows = slice(start, min(start + step, end))
            products = q[rows].double() @ found.T
            yield rows, products.masked_fill(products.isnan(), -torch.inf)


def block_scores(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    *,
    page_size: int,
    first_blocks: int = 0,
    last_blocks: int = 1,
    **layout: Any,
) -> torch.Tensor:
    """Return [heads, rows, blocks] scores: inf for a forced block, and NaN for one not seen."""
    batch, layout = (page_table, cu_rows, seq_lens), layout | {"page_size": page_size}
    pages = -(-_table_tokens(page_table, page_size, layout.get("token_table", False)) // page_size)
    block = torch.arange(pages * page_size // 128, device=q.device)
    scores = torch.zeros(q.shape[1], len(q), len(block), dtype=torch.float64, device=q.device)
    for rows, products in _products(q, keys, *batch, 1, **layout):
        scores[:, rows] = products.unflatten(2, (-1, 128)).amax(3).transpose(0, 1)
    seen = (seen_tokens(len(q), *batch, **layout)[:, None] + 127) // 128
    scores = scores.clamp(max=torch.finfo(torch.float64).max)
    scores = scores.masked_fill((block < first_blocks) | (block >= seen - last_blocks), torch.inf)
    return scores.masked_fill(block >= seen, torch.nan)


def pooled_block_scores(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    *,
    page_size: int,
    block_size: int = 4,
    **layout: Any,
) -> torch.Tensor:
    """Return [1, rows, blocks] scores, with NaN for a block that does not compete."""
    batch, layout = (page_table, cu_rows, seq_lens), layout | {"page_size": page_size}
    pages = -(-_table_tokens(page_table, page_size, layout.get("token_table", False)) // page_size)
    block = torch.arange(pages * page_size // block_size, device=q.device)
    scores = torch.zeros(1, len(q), len(block), dtype=torch.float64, device=q.device)
    for rows, products in _products(q, keys, *batch, block_size, **layout):
        scores[0, rows] = products.relu().sum(1)
    complete = seen_tokens(len(q), *batch, **layout)[:, None] // block_size
    return scores.masked_fill(block >= complete, torch.nan)


def best_blocks(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Return the k highest-scoring blocks, ascending and then -1. NaN stands for no block."""
    scores = torch.nn.functional.pad(scores, (0, k), value=torch.nan)
    best = (0 - scores).sort(stable=True).indices[..., :k]  # which puts NaN last
    beyond = scores.shape[-1]
    best = best.masked_fill(scores.gather(-1, best).isnan(), beyond).sort().values
    return best.masked_fill(best == beyond, -1).int()


def shortfall(scores: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Return by how much each row's best block that was left out beats its worst selected one.

    That is 0 for a right selection, and small where rounding decided a near tie. It is inf if the
    row has too few blocks, one twice, or one that does not compete.

    scores: [heads, rows, width], from `block_scores` or `pooled_block_scores`.
    blocks: [heads, rows, k], without the column of `select_pooled_blocks` for the unfinished block.
    """
    scores = torch.nn.functional.pad(scores, (0, 1), value=torch.nan)
    width, competes = scores.shape[-1], ~scores.isnan()
    places = blocks.long().where((blocks >= 0) & (blocks < width), width - 1)
    selected = torch.zeros_like(competes).scatter_(-1, places, True) & competes
    wanted = competes.sum(-1).clamp(max=blocks.shape[-1])
    is_whole = (selected.sum(-1) == wanted) & ((blocks != -1).sum(-1) == wanted)
    worst = scores.masked_fill(~selected, torch.inf).amin(-1)
    best_left = scores.masked_fill(selected | ~competes, -torch.inf).amax(-1)
    return (best_left - worst).where(best_left > worst, 0).where(is_whole, torch.inf)


def select_blocks(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    k: int,
    *,
    out: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    best = best_blocks(block_scores(q, keys, page_table, cu_rows, seq_lens, **options), k)
    return best if out is None else out.copy_(best)


def select_pooled_blocks(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    k: int,
    *,
    block_size: int = 4,
    out: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    batch = (page_table, cu_rows, seq_lens)
    scores = pooled_block_scores(q, keys, *batch, block_size=block_size, **options)
    seen = seen_tokens(len(q), *batch, **options)[None, :, None]
    unfinished = (seen // block_size).where(seen % block_size > 0, -1).int()
    best = torch.cat([best_blocks(scores, k), unfinished], 2)
    return best if out is None else out.copy_(best)

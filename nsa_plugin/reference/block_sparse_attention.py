"""Block-sparse grouped-query attention in float64."""

from __future__ import annotations

import torch

_VALUES_AT_ONCE = 2**24


def _owners(
    rows: int, cu_rows: torch.Tensor | None, seq_lens: torch.Tensor, longest: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's request and its position there. Both are -1 where no request owns it."""
    lengths = seq_lens.tolist()
    if cu_rows is None:
        bounds = [rows * index // max(len(lengths), 1) for index in range(len(lengths) + 1)]
    else:
        bounds = cu_rows.clamp(0, rows).tolist()
    requests, positions = torch.full((rows,), -1), torch.full((rows,), -1)
    for request, length in enumerate(lengths):
        first, end = bounds[request : request + 2]
        requests[first:end] = request
        positions[first:end] = torch.arange(first - end, 0) + min(max(length, 0), longest)
    return requests.to(seq_lens.device), positions.to(seq_lens.device)


def gather_block_slots(
    blocks: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    cache_slots: int,
    *,
    block_size: int,
    page_size: int,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
) -> torch.Tensor:
    """Return what `block_sparse_attention` leaves in `gathered`."""
    if not page_table.numel() or not len(seq_lens):
        return torch.full_like(blocks, -1)
    span = 1 if token_table else page_size
    requests, positions = _owners(blocks.shape[1], cu_rows, seq_lens, page_table.shape[1] * span)
    own = (requests if table_rows is None else table_rows.long()[requests])[:, None]
    tokens = blocks.long() * block_size
    known = (tokens >= 0) & (tokens <= positions[:, None]) & (own >= 0) & (own < len(page_table))
    slots = page_table[own * known, tokens // span * known].long() * span + tokens % span
    known &= (slots >= 0) & (slots + block_size <= cache_slots) & (slots % block_size == 0)
    return slots.where(known, -1).int()


def block_sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    blocks: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    block_size: int,
    page_size: int,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
    only_rows: list[int] | None = None,
) -> torch.Tensor:
    """With `only_rows`, return the results of just those rows, in that order."""
    first_slots = gather_block_slots(
        blocks,
        page_table,
        cu_rows,
        seq_lens,
        len(k_cache),
        block_size=block_size,
        page_size=page_size,
        table_rows=table_rows,
        token_table=token_table,
    ).long()
    longest = page_table.shape[1] * (1 if token_table else page_size)
    positions = _owners(len(q), cu_rows, seq_lens, longest)[1]
    wanted = torch.tensor(range(len(q)) if only_rows is None else only_rows, device=q.device).long()
    inside, (_, kv_heads, width) = torch.arange(block_size, device=q.device), k_cache.shape
    out = torch.zeros(len(wanted), *q.shape[1:], dtype=torch.float64, device=q.device)
    if not k_cache.numel():
        return out
    at_once = max(_VALUES_AT_ONCE // max(blocks.shape[2] * block_size * width, 1), 1)
    for rows, results in zip(wanted.split(at_once), out.split(at_once), strict=True):
        queries = q[rows].double().unflatten(1, (kv_heads, -1))
        for kv_head, result in enumerate(results.unflatten(1, (kv_heads, -1)).unbind(1)):
            first = first_slots[kv_head, rows, :, None]
            tokens = blocks[kv_head, rows, :, None].long() * block_size + inside
            seen = ((first >= 0) & (tokens <= positions[rows, None, None])).flatten(1)
            slots = (first + inside).flatten(1)
            keys, values = (_read(cache[:, kv_head], slots, seen) for cache in (k_cache, v_cache))
            scores = queries[:, kv_head] @ keys.mT * (scale * k_scale)
            weights = scores.masked_fill(~seen[:, None], -torch.inf).softmax(2)
            result.copy_(weights.masked_fill(~seen[:, None], 0) @ values * v_scale)
    return out


def _read(cache: torch.Tensor, slots: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """Unseen tokens become zeros. Torch cannot index FP8 everywhere, so this takes bytes."""
    tokens = cache.view(torch.uint8)[slots * seen] * seen[..., None]
    return tokens.view(cache.dtype).double()

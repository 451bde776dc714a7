"""Block-sparse grouped-query attention in float64, one row and KV head at a time."""

from __future__ import annotations

import torch


def _owners(
    rows: int, cu_rows: torch.Tensor | None, seq_lens: torch.Tensor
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
        positions[first:end] = torch.arange(first - end, 0) + max(length, 0)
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
    requests, positions = _owners(blocks.shape[1], cu_rows, seq_lens)
    own = (requests if table_rows is None else table_rows.long()[requests])[:, None]
    tokens, span = blocks.long() * block_size, 1 if token_table else page_size
    known = (tokens >= 0) & (tokens <= positions[:, None]) & (tokens < page_table.shape[1] * span)
    known &= (own >= 0) & (own < len(page_table))
    slots = page_table[own * known, tokens // span * known].long() * span + tokens % span
    return slots.where(known & (slots >= 0) & (slots + block_size <= cache_slots), -1).int()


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
    last_token = page_table.shape[1] * (1 if token_table else page_size) - 1
    positions = _owners(len(q), cu_rows, seq_lens)[1].clamp(max=last_token).tolist()
    wanted = range(len(q)) if only_rows is None else only_rows
    inside, group = torch.arange(block_size, device=q.device), q.shape[1] // k_cache.shape[1]
    out = torch.zeros(len(wanted), *q.shape[1:], dtype=torch.float64, device=q.device)
    for place, row in enumerate(wanted):
        for kv_head in range(k_cache.shape[1]):
            first = first_slots[kv_head, row, :, None]
            tokens = blocks[kv_head, row, :, None].long() * block_size + inside
            slots = (first + inside)[(first >= 0) & (tokens <= positions[row])]
            keys, values = (_read(cache[:, kv_head], slots) for cache in (k_cache, v_cache))
            heads = slice(kv_head * group, (kv_head + 1) * group)
            weights = torch.softmax(q[row, heads].double() @ keys.T * (scale * k_scale), 1)
            out[place, heads] = weights @ values * v_scale
    return out


def _read(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Torch cannot index FP8 everywhere, so this moves bytes."""
    return cache.view(torch.uint8)[slots].view(cache.dtype).double()

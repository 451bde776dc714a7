"""Attention over a selection, in float64."""

from __future__ import annotations

import torch

from nsa_plugin.reference.select import selected_pages


def sparse_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    *,
    block_size: int | None = None,
) -> torch.Tensor:
    """Masked float64 attention of [B, Hq, d] over [pages, page_size, H, d] caches."""
    page_size, heads = key_cache.shape[1:3]
    grouped = query.double().unflatten(1, (heads, -1)) / query.shape[-1] ** 0.5
    result = torch.zeros_like(grouped)
    for request, length in enumerate(seq_lens.tolist()):
        token = torch.arange(length, device=query.device)
        where = (page_table[request, token // page_size], token % page_size)
        for head in range(heads):
            mine = indices[head, offsets[request] : offsets[request + 1]].tolist()
            chosen = selected_pages(mine, length, page_size, block_size or page_size)
            if chosen:
                hidden = ~torch.isin(token // page_size, token.new_tensor(chosen))
                scores = grouped[request, head] @ key_cache[:, :, head][where].double().T
                values = value_cache[:, :, head][where].double().masked_fill(hidden[:, None], 0)
                result[request, head] = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values
    return result.flatten(1, 2)

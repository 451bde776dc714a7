"""Page and slot gathering."""

from __future__ import annotations

import torch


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
    page_table: torch.Tensor, token_indices: torch.Tensor, page_size: int = 64
) -> torch.Tensor:
    known = (token_indices >= 0) & (token_indices < page_table.shape[1] * page_size)
    tokens = token_indices.long() * known
    slots = page_table.gather(1, tokens // page_size) * page_size + tokens % page_size
    return torch.where(known, slots, -1).int()

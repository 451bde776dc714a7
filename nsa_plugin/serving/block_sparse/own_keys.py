"""A batch without any prefix brings all of its keys, and can attend to them before any rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nsa_plugin.serving.ranks.shares import to_device


class OwnKeys:
    """Lays a batch's rows out as a small cache, in which each request has consecutive pages."""

    def __init__(self, lengths: Sequence[int], page_size: int, device: torch.device) -> None:
        tokens = torch.tensor(lengths, device="cpu")
        pages = (tokens + page_size - 1) // page_size
        first_pages = pages.cumsum(0) - pages
        gaps = first_pages * page_size - (tokens.cumsum(0) - tokens)
        slots = torch.arange(sum(lengths), device="cpu") + gaps.repeat_interleave(tokens)
        table = first_pages[:, None] + torch.arange(int(pages.max()), device="cpu")
        self.pages = to_device(table.int(), device)
        self._slots, self._size = to_device(slots, device), int(pages.sum()) * page_size

    def cache_of(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` are a layer's keys or values, and may end in padding."""
        cache = rows.new_empty(self._size, *rows.shape[1:])
        return cache.index_copy_(0, self._slots, rows[: self._slots.shape[0]])

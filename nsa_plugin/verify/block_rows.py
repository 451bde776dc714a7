"""Where sampled rows of a block-sparse batch find their tokens, by the scheduler's own records.

The checks go by these, and not by the tables that the kernels were given.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


class RawBatch(NamedTuple):
    page_starts: torch.Tensor
    """[requests, pages]: the slot of each page's first token."""
    page_size: int
    lengths: torch.Tensor
    """[requests]: their tokens, with those of this batch."""
    rows: torch.Tensor
    """[requests]: how many rows each has. They are its last tokens."""
    is_real: torch.Tensor
    """[requests]. A graph's padding all writes to the first page, so what it read is unknown."""

    def in_own_keys(self) -> RawBatch:
        """Return the same requests, as if their pages followed each other from slot 0."""
        counts = (self.lengths + self.page_size - 1) // self.page_size
        pages = torch.arange(self.page_starts.shape[1], device=counts.device)
        first_pages = counts.cumsum(0) - counts
        return self._replace(page_starts=(first_pages[:, None] + pages) * self.page_size)


class SampledRows(NamedTuple):
    page_starts: torch.Tensor
    """[rows, pages]: those of each row's request."""
    page_size: int
    positions: torch.Tensor
    is_known: torch.Tensor
    """[rows]: whether anything is expected of the row."""

    @classmethod
    def of(cls, batch: RawBatch, rows: torch.Tensor) -> SampledRows:
        """`rows` are places in the batch."""
        ends = batch.rows.cumsum(0)
        requests = torch.searchsorted(ends, rows.contiguous(), right=True).clamp(max=len(ends) - 1)
        positions = batch.lengths[requests] - (ends[requests] - rows)
        is_listed = (positions >= 0) & (positions < batch.page_starts.shape[1] * batch.page_size)
        is_known = batch.is_real[requests] & (rows < ends[-1]) & is_listed
        return cls(batch.page_starts[requests].long(), batch.page_size, positions, is_known)

    @property
    def most_tokens(self) -> int:
        return self.page_starts.shape[1] * self.page_size

    def slots(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the slots of [rows, ...] positions. Those that no page holds get any slot."""
        flat = tokens.flatten(1).clamp(0, self.most_tokens - 1)
        starts = self.page_starts.gather(1, flat // self.page_size)
        return (starts + flat % self.page_size).view(tokens.shape)


def read_cache(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Return those rows of a [slots, width] cache in float64. Torch cannot index FP8 itself."""
    rows = cache.view(torch.uint8)[slots.clamp(0, len(cache) - 1)]
    return rows.view(cache.dtype).double()

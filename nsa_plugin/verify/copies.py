"""Copies of a kernel's inputs and results, which a graph makes for the verifier.

A graph makes them in every replay, and their cost is in the number of launches. So tensors that
differ only in their last axis and their type are copied side by side, in one launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch


class Copy(NamedTuple):
    columns: torch.Tensor
    dtype: torch.dtype
    shape: torch.Size

    def read(self) -> torch.Tensor:
        own = self.columns.clone(memory_format=torch.contiguous_format)
        return own.flatten().view(self.dtype).view(self.shape)


class Copier:
    """Each owner's copies share memory. The largest graph is captured first, and sets its size."""

    def __init__(self) -> None:
        self._memory: dict[Hashable, torch.Tensor] = {}

    def copy(self, owner: Hashable, tensors: Sequence[torch.Tensor]) -> list[Copy]:
        rows = list(map(_as_rows, tensors))
        groups = defaultdict(list)
        for index, each in enumerate(rows):
            groups[each.shape[:-1], each.dtype].append(index)
        columns: dict[int, torch.Tensor] = {}
        for members in groups.values():
            copies = self._side_by_side((owner, members[0]), [rows[index] for index in members])
            columns.update(zip(members, copies, strict=True))
        return [Copy(columns[index], t.dtype, t.shape) for index, t in enumerate(tensors)]

    def _side_by_side(self, owner: Hashable, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        key, size = (owner, tensors[0].dtype), sum(tensor.numel() for tensor in tensors)
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = tensors[0].new_empty(size)
        widths = [tensor.shape[-1] for tensor in tensors]
        out = self._memory[key][:size].view(*tensors[0].shape[:-1], sum(widths))
        return torch.cat(tensors, -1, out=out).split(widths, -1)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """View it with at least two axes, and as int32 if its rows consist of whole words."""
    rows = tensor[:, None] if tensor.ndim == 1 else tensor
    counts = (rows.storage_offset(), *rows.stride()[:-1], rows.shape[-1])
    has_words = rows.stride(-1) == 1 and all(count * rows.itemsize % 4 == 0 for count in counts)
    return rows.view(torch.int32) if has_words else rows

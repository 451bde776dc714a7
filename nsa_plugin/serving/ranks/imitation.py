"""For `nsa-plugin bench` on one GPU: rank 0's true work, with made-up rows from the other ranks.

The output is meaningless, so no flag or variable leads here. Only bench's launcher calls `imitate`.
"""

from __future__ import annotations

import functools
from collections import Counter

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.serving.ranks.group import Facts, Group

_imitated: LocalCopies | None = None


def imitate(ranks: int) -> None:
    """Have this lone worker do the work of one of so many ranks. Call it before a model loads."""
    global _imitated
    _imitated = LocalCopies(ranks) if ranks > 1 else None


def imitated_group() -> Group | None:
    return _imitated


class LocalCopies(Group):
    def __init__(self, size: int) -> None:
        self.rank, self.size, self.slowdown, self._totals = 0, size, 1, Counter()

    def publish(self, topic: str, facts: Facts) -> None:
        """There is nobody to tell."""

    def facts_of_others(self, topic: str) -> dict[int, Facts]:
        return {}

    def _all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> None:
        """Each rank's share is ours rotated. Plain copies would let attention's reads hit in L2."""
        torch.index_select(share, 0, _rotations(len(share), self.size, share.device), out=whole)

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        received.copy_(sent)


@functools.lru_cache(maxsize=16)
def _rotations(rows: int, ranks: int, device: torch.device) -> torch.Tensor:
    shifts = torch.arange(ranks, device=device)[:, None] * cdiv(rows, ranks)
    return ((torch.arange(rows, device=device) + shifts) % rows).flatten()

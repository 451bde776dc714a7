"""How a batch's rows are shared among ranks that all hold them, and put together again."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.serving.ranks.group import Group

STRIPE = 4
"""DeepGEMM scores up to 4 neighbouring rows together, over the keys that any of them sees."""


class Stripes:
    """Rows dealt to the ranks a few at a time, which balances work that differs by row.

    Shares are equal, and never empty: the last row is repeated to fill them.
    """

    def __init__(self, rows: int, group: Group, device: torch.device) -> None:
        self.rows, self._group = rows, group
        self._rounds = math.ceil(rows / (STRIPE * group.size))
        self.own = self.rows_of(group.rank, device)
        gathered = self._places(device).view(group.size, self._rounds, STRIPE)
        self._sources = gathered.transpose(0, 1).flatten()[:rows]

    def rows_of(self, rank: int, device: torch.device) -> torch.Tensor:
        """Return a rank's rows, ascending."""
        dealt = self._places(device).view(self._rounds, self._group.size, STRIPE)
        return dealt[:, rank].clamp(max=self.rows - 1).flatten()

    def _places(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self._rounds * self._group.size * STRIPE, device=device)

    def gather(self, share: torch.Tensor, out: torch.Tensor) -> None:
        """Write every rank's results to the [rows, ...] `out`. `share` has those of `own`."""
        whole = share.new_empty(self._group.size * len(share), *share.shape[1:])
        self._group.all_gather(whole, share)
        torch.index_select(whole, 0, self._sources, out=out)

    def others_rows(self, count: int) -> list[int]:
        """Return up to `count` rows that other ranks own, spread over the ranks and the batch."""
        size, rows = self._group.size, set()
        for index in range(count):
            rank = (self._group.rank + 1 + index % (size - 1)) % size
            turn = (self._rounds - 1) * (index + 1) // count
            row = (turn * size + rank) * STRIPE + index % STRIPE
            rows.add(row if row < self.rows else row - size * STRIPE)
        return sorted(row for row in rows if row >= 0)


def attend_on_share(
    group: Group,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    real_rows: int,
    attend: Callable[[torch.Tensor, slice], torch.Tensor],
) -> torch.Tensor:
    """Trade this rank's heads of all rows for all heads of a block of rows, attend, and trade back.

    q_nope: [rows, heads, latent] and q_rope: [rows, heads, rope], in bf16.
    real_rows: later rows are padding, and give zeros.
    attend: takes [n, all heads, latent + rope] queries and their place in the batch, and returns
        [n, all heads, latent]. Past top-k all rows cost the same, so blocks are balanced.
    """
    rows, heads, latent = q_nope.shape
    queries = _exchange(group, pack_queries(q_nope, q_rope, group.size))
    block = queries.shape[2]
    first = group.rank * block
    own = min(block, max(real_rows - first, 0))
    mixed = None
    if own:
        mixed = attend(queries.flatten(0, 1).transpose(0, 1)[:own], slice(first, first + own))
    del queries

    sent = q_nope.new_empty(group.size, block, heads, latent)
    if mixed is not None:
        by_rank = mixed.unflatten(1, (group.size, heads)).transpose(0, 1)
        # torch copies strided tensors an element at a time, so the elements are made wide.
        sent[:, :own].view(torch.complex128).copy_(by_rank.view(torch.complex128))
        del mixed, by_rank
    if own < block:
        sent[:, own:].zero_()
    return _exchange(group, sent).flatten(0, 1)[:rows]


def _exchange(group: Group, sent: torch.Tensor) -> torch.Tensor:
    received = torch.empty_like(sent)
    group.all_to_all(received, sent)
    return received

"""How a batch's rows are shared among ranks that all hold them, and put together again."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.serving.ranks.group import Group

STRIPE = 4
"""DeepGEMM scores up to 4 neighbouring rows together, over the keys that any of them sees."""


class Rows(NamedTuple):
    """Some of a batch's rows, by their ascending places in it."""

    on_host: torch.Tensor
    on_device: torch.Tensor

    @classmethod
    def at(cls, places: torch.Tensor, device: torch.device) -> Rows:
        return cls(places, to_device(places, device))

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return these rows of a tensor that has all of the batch's."""
        if tensor.dtype is torch.float8_e4m3fn:  # which torch cannot index
            return tensor.view(torch.uint8).index_select(0, self.on_device).view(tensor.dtype)
        return tensor.index_select(0, self.on_device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host, without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Stripes:
    """Rows dealt to the ranks a few at a time, which balances work that differs by row.

    Shares are equal, and never empty: the last row is repeated to fill them.
    """

    def __init__(
        self, rows: int, group: Group, device: torch.device, sharers: int | None = None
    ) -> None:
        """Each run of so many `sharers` among the ranks deals all rows, and by default all do.

        The whole group still joins one collective, since a communicator of their own would take
        memory on every rank.
        """
        self.rows, self._group, self._sharers = rows, group, sharers or group.size
        self._rank = group.rank % self._sharers
        self._rounds = cdiv(rows, STRIPE * self._sharers)
        self._places = torch.arange(self._rounds * self._sharers * STRIPE, device="cpu")
        own = self.rows_of(self._rank)
        sources = self._places.view(self._sharers, self._rounds, STRIPE).transpose(0, 1).flatten()
        first_source = (group.rank - self._rank) * len(own)
        both = to_device(torch.cat([own, sources[:rows] + first_source]), device)
        self.own, self._sources = Rows(own, both[: len(own)]), both[len(own) :]
        self.has_others = bool(self.others_rows(1))
        """Whether any other rank has a real row."""

    def rows_of(self, rank: int) -> torch.Tensor:
        """Return the rows of one of the sharers, ascending and on the host."""
        dealt = self._places.view(self._rounds, self._sharers, STRIPE)
        return dealt[:, rank].clamp(max=self.rows - 1).flatten()

    def gather(self, share: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Return every sharer's results as [rows, width]. `share` has those of `own`."""
        whole = share.new_empty(self._group.size * share.shape[0], share.shape[1])
        self._group.all_gather(whole, share)
        return torch.index_select(whole, 0, self._sources, out=out)

    def others_rows(self, count: int) -> list[int]:
        """Return up to `count` rows that other sharers own, spread over them and the batch."""
        size, rows = self._sharers, set()
        for index in range(count):
            rank = (self._rank + 1 + index % (size - 1)) % size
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
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Trade this rank's heads of all rows for all heads of a block of rows, attend, and trade back.

    q_nope: [rows, heads, latent] and q_rope: [rows, heads, rope], in bf16.
    real_rows: later rows are padding, and give zeros.
    attend: takes [n, all heads, latent + rope] queries and their place in the batch, and returns
        [n, all heads, latent]. Past top-k all rows cost the same, so blocks are balanced.
    out: like `q_nope`, and contiguous.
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
    if out is not None and rows == group.size * block:
        group.all_to_all(out.view_as(sent), sent)
        return out
    received = _exchange(group, sent).flatten(0, 1)[:rows]
    return received if out is None else out.copy_(received)


def _exchange(group: Group, sent: torch.Tensor) -> torch.Tensor:
    received = torch.empty_like(sent)
    group.all_to_all(received, sent)
    return received

"""Ranks exchange slots, though each allocates its own. A checksum shows that they hold the same."""

from __future__ import annotations

import torch

from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.stock.protocols import ForwardBatch

_SMALLEST_PAGE = 64


class SlotChecksum:
    """The first layer that selects starts the comparison, and the last reads its result.

    The GPU then has a whole forward pass in its queue, so it never waits for the host. And no token
    has left the server yet.
    """

    def __init__(self, req_to_token: torch.Tensor, batch: ForwardBatch, longest: int) -> None:
        """Sum the first slot of each page, weighted by its position, for each request."""
        longest = min(longest, req_to_token.shape[1])  # a made-up batch may pass the context
        positions = torch.arange(1, longest + 1, _SMALLEST_PAGE, device=req_to_token.device)
        slots = req_to_token[:, :longest:_SMALLEST_PAGE].index_select(0, batch.req_pool_indices)
        self._own = (slots * positions * (positions <= batch.seq_lens[:, None])).sum(1)
        self._all: torch.Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    def exchange(self, group: Group) -> None:
        self._all = group.gather_checksums(self._own).to("cpu", non_blocking=True)
        if self._own.is_cuda:
            self._arrival = torch.cuda.current_stream().record_event()

    def confirm(self) -> None:
        assert self._all is not None, "the checksums have been exchanged"
        if self._arrival is not None:
            self._arrival.synchronize()
        first, *others = self._all.tolist()
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                raise RuntimeError(
                    f"nsa_plugin splits rows across ranks, but ranks 0 and {rank} keep this batch "
                    "in different KV pages. To serve without the split, set "
                    "NSA_PLUGIN_FAST=prefill,decode,indexer,metadata"
                )

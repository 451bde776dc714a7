"""What we know of one batch, from the moment when stock builds its metadata. Families add to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import torch

from nsa_plugin.counters import BATCHES, Row
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock.batches import graph_batch, is_prefill, place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch

if TYPE_CHECKING:
    from nsa_plugin.serving.selection.split import RowSplit

B = TypeVar("B", bound="Batch")


class Counts:
    """Counts one batch, once for each kernel that is launched for it.

    A decode graph's kernels are launched when it is captured, and counted when it is replayed.
    """

    def __init__(self, is_graph: bool) -> None:
        self._is_graph = is_graph
        self._rows: tuple[Row, ...] = ()
        self.replay = BATCHES.event()

    def add(self, stage: str, kernel: str) -> None:
        if (stage, kernel) in self._rows:
            return
        self._rows += ((stage, kernel),)
        if self._is_graph:
            self.replay = BATCHES.event(*self._rows)
        else:
            BATCHES.add(stage, kernel)


class Batch:
    """A decode graph has one for all of its replays."""

    def __init__(self, forward_batch: ForwardBatch, draft_step: int | None, counts: Counts) -> None:
        self.place, self.counts = place_of(forward_batch, draft_step), counts
        self.is_prefill = is_prefill(forward_batch.forward_mode)
        self.new: tuple[int, ...] = ()
        """In prefill: each request's new tokens, which are the batch's rows."""
        self.total: tuple[int, ...] = ()
        """In prefill: each request's tokens, with its prefix."""
        # A data-parallel rank's batch that only poses as a prefill may lack these lengths.
        if self.is_prefill and forward_batch.seq_lens_cpu is not None:
            self.new = tuple(forward_batch.extend_seq_lens_cpu or ())
            self.total = tuple(forward_batch.seq_lens_cpu.tolist())
        self.rows, self.longest = sum(self.new), max(self.total, default=0)
        self.split: RowSplit | None = None
        """If each rank selects for only its share of the rows: how they are shared."""

    @classmethod
    def before_any(cls: type[B]) -> B:
        """Return an empty batch, for a backend that has not had one yet."""
        nothing = torch.zeros(0, device="cpu")
        return cls(graph_batch(Mode.DECODE, nothing, nothing), None, Counts(is_graph=True))

    def count(self, stage: str, kernel: str) -> None:
        """Note that `kernel` was launched for a stage of the work, such as attention."""
        self.counts.add(stage, kernel)

"""What features tell the verifier. With it off they get `Checks`, which does nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.replays import Check
from nsa_plugin.verify.report import Place

SAMPLED_ROWS = 4
Compare = Callable[..., Sequence[Comparison]]


class Op(NamedTuple):
    """A kernel whose calls are checked on a few rows."""

    name: str
    field: str
    """What a report calls the result, after the layer's number."""
    compare: Compare
    """It takes the batch's place, the field's full name, and then the call's arguments."""
    may_hold: bool = True
    """Whether a graph leaves the call's tensors unchanged. If not, it must copy the samples."""


def sampled_rows(rows: int) -> slice:
    """Spread over the batch. Padding comes last, so the first is always a real one."""
    return slice(0, rows, max(1, cdiv(rows, SAMPLED_ROWS)))


class Checks:
    is_on = False
    """For a caller whose arguments would themselves cost the host time."""

    def call(
        self,
        op: Op,
        place: Place,
        layer: int,
        shared: Sequence[object],
        by_row: Sequence[torch.Tensor],
        in_batch: Callable[[int], int] = int,
    ) -> None:
        """Check a call on sampled rows: now, or after each replay of the graph in capture.

        The op's `compare` gets `shared`, and then the samples of `by_row`. If those hold only some
        of the batch's rows, `in_batch` gives a row's place in it.
        """

    def rows(
        self, op: str, layer: int, count: int, check: Callable[[], tuple[list[int], Comparison]]
    ) -> None:
        """Outside graphs, run a check that chooses its own rows among the batch's `count`."""

    def in_graph(
        self,
        owner: Hashable,
        kind: str,
        compare: Compare,
        shared: Sequence[object],
        copied: Sequence[torch.Tensor],
    ) -> None:
        """Have the graph in capture copy some tensors, to compare them whole after its replays."""

    def before_replay(self, owner: Hashable, kind: str, expect: Callable[[], Check]) -> None:
        """If the next replay is due for a check, `expect` computes what it should leave behind."""

    def around(self, op: str, expect: Callable[[], Check], launch: Callable[[], None]) -> None:
        """Call `launch`. If it is due for a check, `expect` first computes what it should do."""
        launch()

"""Which calls of our kernels the verifier looks at, and which of their rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.serving.verifier.checks import Checks, Compare, Op, sampled_rows
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.replays import Check
from nsa_plugin.verify.report import Place, VerificationError

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

MAX_ROWS_HELD = 16
"""Holding costs each graph its batch's memory, and copying costs each replay some time. So the
small graphs, whose replays are short, hold."""


class SpotChecks(Checks):
    """A graph must hold or copy what is checked, in every replay, checked or not.

    So unless every replay is checked, one layer stands for all, and its number follows the batch.
    The first draft step stands for all steps. The ops then take turns, since each check takes the
    host some milliseconds.
    """

    is_on = True

    def __init__(self, watcher: GraphWatcher, layers: Callable[[], list[int]]) -> None:
        """`layers` gives the numbers of those that can stand for all."""
        self._watcher, self._layers = watcher, layers
        self._is_checking = False
        """A check may call our kernels, and those calls are not checked in turn."""

    def call(
        self,
        op: Op,
        place: Place,
        layer: int,
        shared: Sequence[object],
        by_row: Sequence[torch.Tensor],
        in_batch: Callable[[int], int] = int,
    ) -> None:
        count = len(by_row[0])
        if not self._covers(layer, count):
            return
        rows, is_sampling = sampled_rows(count), self._watcher.verifier.is_sampling
        samples, owner = [tensor[rows] for tensor in by_row], self._owner(op.name, layer)

        def check(*samples: torch.Tensor) -> list[Comparison]:
            found = op.compare(place, f"layer {layer} {op.field}", *shared, *samples)
            return _in_batch_rows(found, lambda sample: in_batch(sample * rows.step))

        if is_capturing(by_row[0]):
            self._watcher.record(
                owner,
                place.mode,
                check,
                *samples,
                turn=op.name if is_sampling else None,
                hold=op.may_hold and is_sampling and count <= MAX_ROWS_HELD,
            )
        else:
            self._check_now(owner, op.name, partial(check, *samples))

    def rows(
        self, op: str, layer: int, count: int, check: Callable[[], tuple[list[int], Comparison]]
    ) -> None:
        def in_batch_rows() -> list[Comparison]:
            rows, comparison = check()
            return _in_batch_rows([comparison], rows.__getitem__)

        if self._covers(layer, count):
            self._check_now(self._owner(op, layer), op, in_batch_rows)

    def in_graph(
        self,
        owner: Hashable,
        kind: str,
        compare: Compare,
        shared: Sequence[object],
        copied: Sequence[torch.Tensor],
    ) -> None:
        self._watcher.record((id(self), owner), kind, partial(compare, *shared), *copied)

    def before_replay(self, owner: Hashable, kind: str, expect: Callable[[], Check]) -> None:
        verifier = self._watcher.verifier
        if verifier.is_replay_due(owner):
            with verifier.reporting():
                verifier.expect(owner, kind, [expect()])

    def around(self, op: str, expect: Callable[[], Check], launch: Callable[[], None]) -> None:
        verifier = self._watcher.verifier
        check = expect() if verifier.is_due((id(self), op)) else None
        launch()
        if check:
            verifier.check_between_replays(op, check)

    def _covers(self, layer: int, rows: int) -> bool:
        if self._is_checking or not rows:
            return False
        if not self._watcher.verifier.is_sampling:
            return True
        layers = self._layers()
        return layer == layers[rows % len(layers)]

    def _check_now(self, owner: Hashable, op: str, check: Check) -> None:
        verifier = self._watcher.verifier
        if self._watcher.in_capture or not verifier.is_due(owner):
            return
        self._is_checking = True
        try:
            verifier.check_call(op, check)
        finally:
            self._is_checking = False

    def _owner(self, op: str, layer: int) -> Hashable:
        return id(self), op, None if self._watcher.verifier.is_sampling else layer


def _in_batch_rows(found: Sequence[Comparison], in_batch: Callable[[int], int]) -> list[Comparison]:
    """Have failures name the batch's rows, and not the sample's."""

    def explain(comparison: Comparison) -> VerificationError | None:
        if error := comparison.explain():
            error.row = in_batch(error.row)
        return error

    return [Comparison(each.differs, partial(explain, each)) for each in found]

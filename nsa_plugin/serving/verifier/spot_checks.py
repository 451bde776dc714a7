"""Which calls of the fast kernels the verifier looks at, and which of their rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import Place, VerificationError

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher
    from nsa_plugin.verify.replays import ReplayVerifier

SAMPLED_ROWS = 4
MAX_ROWS_HELD = 16
"""Holding costs each graph its batch's memory, and copying costs each replay some time. So the
small graphs, whose replays are short, hold."""
_RowCheck = Callable[..., list[Comparison]]


def sampled_rows(rows: int) -> slice:
    """Spread over the batch. Padding comes last, so the first is always a real one."""
    return slice(0, rows, max(1, -(-rows // SAMPLED_ROWS)))


class SpotChecks:
    """A graph must hold or copy what is checked, in every replay, checked or not.

    So unless every replay is checked, one layer stands for all, and its number follows the batch.
    The first draft step stands for all steps. The ops then take turns, since each check takes the
    host some milliseconds.
    """

    def __init__(self, watcher: GraphWatcher, layers: list[int]) -> None:
        self._watcher, self._layers = watcher, layers

    @property
    def verifier(self) -> ReplayVerifier:
        return self._watcher.verifier

    def covers(self, layer: int, rows: int) -> bool:
        everywhere = not self._watcher.verifier.is_sampling
        return rows > 0 and (everywhere or layer == self._layers[rows % len(self._layers)])

    def add(
        self,
        op: str,
        place: Place,
        layer: int,
        check: _RowCheck,
        *inputs: torch.Tensor,
        in_batch: Callable[[int], int] = int,
        may_hold: bool = True,
    ) -> None:
        """Have `check(*inputs)` run on sampled rows: now, or after each replay of this graph.

        If the inputs hold only some of the batch's rows, `in_batch` gives a row's place in it.
        Unless it `may_hold` them, a graph copies the samples, as it must if it changes them later.
        """
        rows = sampled_rows(len(inputs[0]))
        check = partial(_in_batch_rows, lambda sample: in_batch(sample * rows.step), check)
        samples = [tensor[rows] for tensor in inputs]
        if is_capturing(inputs[0]):
            is_sampling = self._watcher.verifier.is_sampling
            self._watcher.record(
                self._owner(op, layer),
                place.mode,
                check,
                *samples,
                turn=op if is_sampling else None,
                hold=may_hold and is_sampling and len(inputs[0]) <= MAX_ROWS_HELD,
            )
        else:
            self._check_now(op, layer, partial(check, *samples))

    def add_rows(self, op: str, layer: int, rows: Sequence[int], check: _RowCheck) -> None:
        """Outside graphs, have `check()` run on rows of the batch that the caller has chosen."""
        self._check_now(op, layer, partial(_in_batch_rows, rows.__getitem__, check))

    def _check_now(self, op: str, layer: int, check: _RowCheck) -> None:
        verifier = self._watcher.verifier
        if not self._watcher.in_capture and verifier.is_due(self._owner(op, layer)):
            verifier.check_call(op, check)

    def _owner(self, op: str, layer: int) -> Hashable:
        return id(self), op, None if self._watcher.verifier.is_sampling else layer


def _in_batch_rows(
    in_batch: Callable[[int], int], check: _RowCheck, *samples: torch.Tensor
) -> list[Comparison]:
    def explain(comparison: Comparison) -> VerificationError | None:
        if error := comparison.explain():
            error.row = in_batch(error.row)
        return error

    return [Comparison(each.differs, partial(explain, each)) for each in check(*samples)]

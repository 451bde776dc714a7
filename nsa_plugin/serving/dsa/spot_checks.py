"""Which calls of the fast kernels the verifier looks at, and which of their rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import Place, VerificationError

if TYPE_CHECKING:
    from nsa_plugin.serving.graphs import GraphWatcher

SAMPLED_ROWS = 4
MOST_ROWS_HELD = 16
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

    def covers(self, layer: int, rows: int) -> bool:
        everywhere = not self._watcher.verifier.is_sampling
        return rows > 0 and (everywhere or layer == self._layers[rows % len(self._layers)])

    def add(
        self, op: str, place: Place, layer: int, check: _RowCheck, *inputs: torch.Tensor
    ) -> None:
        """Have `check(*inputs)` run on sampled rows: now, or after each replay of this graph."""
        rows = sampled_rows(len(inputs[0]))
        check = partial(_in_batch_rows, rows.step, check)
        samples = [tensor[rows] for tensor in inputs]
        verifier = self._watcher.verifier
        owner = (id(self), op, None if verifier.is_sampling else layer)
        if is_capturing(inputs[0]):
            turn = op if verifier.is_sampling else None
            hold = verifier.is_sampling and len(inputs[0]) <= MOST_ROWS_HELD
            self._watcher.record(owner, place.mode, check, *samples, turn=turn, hold=hold)
        elif not self._watcher.in_capture and verifier.is_due(owner):
            verifier.check_call(op, partial(check, *samples))


def _in_batch_rows(step: int, check: _RowCheck, *samples: torch.Tensor) -> list[Comparison]:
    def explain(comparison: Comparison) -> VerificationError | None:
        if error := comparison.explain():
            error.row *= step
        return error

    return [Comparison(each.differs, partial(explain, each)) for each in check(*samples)]

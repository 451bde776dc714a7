"""Comparisons that are made on the device, and whose verdict the host reads when it likes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from nsa_plugin.verify.report import Place, VerificationError, first_difference


class Comparison(NamedTuple):
    differs: torch.Tensor
    """One boolean."""
    explain: Callable[[], VerificationError | None]
    """It reads copies, since the server may have reused its buffers by then."""


def compare(
    place: Place,
    name: str,
    expected: torch.Tensor,
    actual: torch.Tensor,
    wrong: torch.Tensor | None = None,
) -> Comparison:
    """`wrong` marks the entries that fail, by default the unequal ones."""
    differs = (expected != actual if wrong is None else wrong).any()
    explain = partial(first_difference, place, name, expected, actual.clone(), wrong)
    return Comparison(differs, explain)


def compare_large(
    place: Place,
    name: str,
    expected: torch.Tensor,
    actual: torch.Tensor,
    wrong: torch.Tensor,
    row_numbers: torch.Tensor | None = None,
    note: str = "",
) -> Comparison:
    """Like `compare` for matrices, but only the first wrong entry and the count are kept.

    All the comparisons of a replay live until its verdict is read, so copies for every layer could
    take gigabytes. `row_numbers` says what a report calls each row, by default its index.
    """
    count, width = wrong.sum(dtype=torch.int32), wrong.shape[1]
    if not wrong.numel():
        return Comparison(count > 0, lambda: None)
    first = wrong.flatten().view(torch.uint8).argmax(0, keepdim=True)
    row = first // width if row_numbers is None else row_numbers[first // width]
    values = expected.take(first), actual.take(first)

    def explain() -> VerificationError:
        column, (wanted, found) = int(first) % width, (value.item() for value in values)
        return VerificationError(*place, name, int(row), column, wanted, found, int(count), note)

    return Comparison(count > 0, explain)


class Verdict:
    """Whether any of the comparisons failed. Making it does not wait for the device."""

    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        self._comparisons, self._arrival = comparisons, None
        flags = torch.stack([each.differs for each in comparisons] or [torch.tensor(False)])
        self._flags = flags.to("cpu", non_blocking=True)
        if flags.is_cuda:
            self._arrival = torch.cuda.current_stream(flags.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def confirm(self) -> None:
        """Wait for it, and raise the first failure's `VerificationError`."""
        if self._arrival is not None:
            self._arrival.synchronize()
        for comparison, differs in zip(self._comparisons, self._flags.tolist(), strict=False):
            if differs and (error := comparison.explain()):
                raise error


def confirm(comparisons: Sequence[Comparison]) -> None:
    Verdict(comparisons).confirm()

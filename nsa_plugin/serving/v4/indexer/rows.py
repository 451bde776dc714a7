"""Which rows of a prefill one rank scores, and in what pieces, so that memory stays bounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from nsa_plugin.kernels.layouts import INDEX_FP8
from nsa_plugin.serving.ranks.shares import to_device
from nsa_plugin.serving.selection.paged import score_width
from nsa_plugin.serving.v4.costs import INDEXED_RATIO

SCORE_BYTES = 3 * 2**27
"""The most that the scores of one slice of rows take."""
KEY_BYTES = 2**27
"""The most that the gathered keys of one piece take. A request of 1M tokens needs a quarter."""
_ROWS_PER_SM = 4
"""DeepGEMM gives an SM two or four rows at a time."""


class Piece(NamedTuple):
    """Neighbouring requests, whose keys are gathered together."""

    requests: slice
    keys: int
    longest: int
    """The keys of its longest request."""
    slices: list[slice]
    """Its rows among those that are scored. Each slice is one launch."""


class ScoredRows(NamedTuple):
    """The rows that are scored. The tensors are int32, and on the device."""

    request: torch.Tensor
    lengths: torch.Tensor
    """The keys that each one sees."""
    starts: torch.Tensor
    """Where they begin among the keys of its piece."""
    ends: torch.Tensor
    first_rows: torch.Tensor
    """By request, its first row in the batch."""
    request_keys: torch.Tensor
    pieces: list[Piece]


def plan_rows(
    new: Sequence[int],
    total: Sequence[int],
    index: torch.Tensor,
    sms: int,
    device: torch.device,
) -> ScoredRows:
    """Describe the rows `index`, an ascending tensor on the host, with one copy to the device."""
    request, tokens_seen, first_rows = place_rows(new, total, index)
    keys = index.new_tensor(total) // INDEXED_RATIO
    lengths, first_keys, pieces = tokens_seen // INDEXED_RATIO, keys.cumsum(0) - keys, []
    for requests in _within_key_bytes(keys.tolist()):
        first_keys[requests] -= int(first_keys[requests.start])
        bounds = index.new_tensor([requests.start, requests.stop])
        first, end = torch.searchsorted(request, bounds).tolist()
        longest = int(keys[requests].max())
        step = _rows_per_slice(longest, sms)
        slices = [slice(row, min(row + step, end)) for row in range(first, end, step)]
        pieces.append(Piece(requests, int(keys[requests].sum()), longest, slices))

    starts = first_keys[request]
    columns = (request, lengths, starts, starts + lengths, first_rows, keys)
    packed = to_device(torch.cat(columns).int(), device)
    return ScoredRows._make((*packed.split([len(column) for column in columns]), pieces))


def place_rows(
    new: Sequence[int], total: Sequence[int], index: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each row's request and the tokens that it sees, and each request's first row."""
    counts = index.new_tensor(new)
    row_ends = counts.cumsum(0)
    request = torch.searchsorted(row_ends, index, right=True)
    return request, index + 1 + (index.new_tensor(total) - row_ends)[request], row_ends - counts


def rows_of(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    """A short prefill waits for the host, which pays even for a view of the whole."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def _within_key_bytes(keys: Sequence[int]) -> Iterator[slice]:
    first = held = 0
    for request, count in enumerate(keys):
        if held and (held + count) * INDEX_FP8.token_bytes > KEY_BYTES:
            yield slice(first, request)
            first, held = request, 0
        held += count
    yield slice(first, len(keys))


def _rows_per_slice(longest: int, sms: int) -> int:
    """Whole waves of rows keep every SM busy until a launch ends."""
    rows, wave = max(1, SCORE_BYTES // (4 * score_width(longest))), sms * _ROWS_PER_SM
    return rows // wave * wave or rows

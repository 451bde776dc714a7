"""Which index keys some rows see, and in what pieces they are scored, so that memory is bounded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.select.fp4_portable import BLOCK_KEYS
from nsa_plugin.serving.v4.indexer.rows import SCORE_BYTES, rows_of


class Candidates(NamedTuple):
    """Each row's best blocks, ascending and then -1. Both tensors are [rows, blocks] int32."""

    blocks: torch.Tensor
    places: torch.Tensor
    """Where the cache has them, as a page table for pages of one block."""


class Run(NamedTuple):
    """Neighbouring requests with equally many rows, which one launch scores."""

    rows: slice
    """Among those of its piece."""
    lengths: torch.Tensor
    page_table: torch.Tensor


class Piece(NamedTuple):
    """Neighbouring rows, whose scores exist at the same time."""

    rows: slice
    lengths: torch.Tensor
    requests: torch.Tensor
    width: int
    runs: list[Run]


class _Share(NamedTuple):
    """A request's rows in one piece."""

    request: int
    rows: int


@dataclass
class SeenKeys:
    """It serves all layers of one ratio, for one forward pass. The tensors are int32."""

    lengths: torch.Tensor
    """The keys that each row sees."""
    requests: torch.Tensor
    """Each row's row of `page_table`. They ascend."""
    page_table: torch.Tensor
    page_size: int
    row_counts: Sequence[int]
    """By request, on the host: its rows."""
    key_counts: Sequence[int]
    """By request, on the host: the most keys that it may have."""
    in_batch: Callable[[int], int] = int
    """It gives a row's place in the batch."""
    candidates: Candidates | None = None
    """One layer publishes them for the later ones."""
    _pieces: dict[bool, list[Piece]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.longest = max(self.key_counts, default=0)

    def pieces(self, top_k: int, candidate_keys: int, among_candidates: bool) -> list[Piece]:
        """A piece of whole rows also needs room for its blocks' maxima, and its candidates' scores.

        Requests with at most `top_k` keys select them all, so no run scores them.
        """

        def max_rows(keys: int) -> int:
            whole = 0 if among_candidates else self._pages(keys) * self.page_size
            return max(1, SCORE_BYTES // (4 * (whole + whole // BLOCK_KEYS + candidate_keys)))

        if among_candidates not in self._pieces:
            pieces, first = [], 0
            for shares in _cut(self.row_counts, self.key_counts, max_rows):
                piece = self._piece(shares, first, top_k)
                pieces.append(piece._replace(width=candidate_keys) if among_candidates else piece)
                first = piece.rows.stop
            self._pieces[among_candidates] = pieces
        return self._pieces[among_candidates]

    def _pages(self, keys: int) -> int:
        return min(max(cdiv(keys, self.page_size), 1), self.page_table.shape[1])

    def _piece(self, shares: list[_Share], first: int, top_k: int) -> Piece:
        rows = slice(first, first + sum(share.rows for share in shares))
        pages = self._pages(max(self.key_counts[share.request] for share in shares))
        lengths, runs, end = rows_of(self.lengths, rows), [], 0
        # The difference stays the same until a request without rows is skipped.
        for _, group in groupby(enumerate(shares), lambda n: (n[1].rows, n[1].request - n[0])):
            alike = [share for _, share in group]
            own = slice(end, end + len(alike) * alike[0].rows)
            requests, end = slice(alike[0].request, alike[-1].request + 1), own.stop
            if max(self.key_counts[requests]) > top_k:
                runs.append(Run(own, rows_of(lengths, own), self.page_table[requests, :pages]))
        return Piece(rows, lengths, rows_of(self.requests, rows), pages * self.page_size, runs)


def _cut(
    row_counts: Sequence[int], key_counts: Sequence[int], max_rows: Callable[[int], int]
) -> Iterator[list[_Share]]:
    """A request is cut only if it does not fit in a piece of its own."""
    shares: list[_Share] = []
    held = widest = 0
    for request, (left, keys) in enumerate(zip(row_counts, key_counts, strict=True)):
        while left:
            if shares and held + left > max_rows(max(widest, keys)):
                yield shares
                shares, held, widest = [], 0, 0
            taken = min(left, max_rows(keys))
            shares.append(_Share(request, taken))
            held, widest, left = held + taken, max(widest, keys), left - taken
    if shares:
        yield shares

"""Cases for `block_maxima` and `gather_blocks`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import blocks as reference


@dataclass(frozen=True)
class Rows:
    width: int
    lengths: Sequence[int]
    chosen: int = 12
    page_size: int = 64
    is_odd: bool = False
    """Whether scores may be infinite or NaN, and blocks, pages and requests out of range."""

    def _scores(self, arena: Arena) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows are strided. Past its length, each has what would win if it were read."""
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        scores = arena.normal(len(lengths), self.width + 16) - 3
        if self.is_odd:
            scores[:, 3::11], scores[:, 5::29] = torch.nan, torch.inf
            scores[:, 8:16], scores[:, 16:24] = torch.nan, -torch.inf
        scores[torch.arange(self.width + 16) >= lengths[:, None]] = 1e30
        return arena.input("scores", scores)[:, : self.width], arena.input("lengths", lengths)

    def maxima(self, kernel: Callable, arena: Arena) -> None:
        inputs = self._scores(arena)
        (maxima, counts), (expected, expected_counts) = (
            kernel(*inputs),
            reference.block_maxima(*inputs),
        )
        expect_equal("counts", counts, expected_counts)
        is_unwritten = torch.arange(self.width // 8, device=arena.device) >= counts[:, None]
        expect_equal("maxima", maxima.masked_fill(is_unwritten, -torch.inf), expected)

    def gather(self, kernel: Callable, arena: Arena) -> None:
        rows, pages = len(self.lengths), self.width // self.page_size
        scores, lengths = self._scores(arena)
        blocks = torch.randint(-1, self.width // 8 + 1, (rows, self.chosen), generator=arena.random)
        blocks[:, 0] = (lengths.cpu().long() - 1) // 8
        table, requests = arena.permutation(3 * (pages + 2)).view(3, -1), torch.arange(rows) % 3
        if self.is_odd:
            blocks[:, 1:3] = torch.tensor([-(2**31), 2**31 - 1])
            table[:, 0], table[:, 1], pages = -1, 2**31 - 1, pages - 1
            requests[-2:] = torch.tensor([-1, 3])
        inputs = (
            scores,
            lengths,
            arena.input("blocks", blocks, torch.int32),
            arena.input("page_table", table)[:, :pages],
            arena.input("table_rows", requests, torch.int32),
            self.page_size,
        )
        places = arena.output("places", rows, self.chosen)
        expected_places = places.clone()
        expected = reference.gather_blocks(*inputs, expected_places)
        expect_equal("the scores", kernel(*inputs, places), expected)
        expect_equal("places", places, expected_places)


ROWS = {
    "lengths around a block's end": Rows(128, [0, 1, 7, 8, 9, 127, 128]),
    "long rows": Rows(140_032, [140_001, 65_536, 300], chosen=2048),
    "513 blocks, in pages of 128": Rows(8192, [8190, 4100], chosen=513, page_size=128),
    "inputs out of range": Rows(256, [-3, 2**31 - 1, 250, 100, 256, 256], 40, is_odd=True),
    "no rows": Rows(64, []),
}
CASES = [
    *(Case("block_maxima", name, rows.maxima) for name, rows in ROWS.items()),
    *(Case("gather_blocks", name, rows.gather) for name, rows in ROWS.items()),
]

"""Cases for page gathering and slot gathering."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import select as reference


@dataclass(frozen=True)
class Selection:
    lengths: Sequence[int]
    chosen: Sequence[Sequence[Sequence[int]]]
    """Indices by head, then by request."""
    page_size: int = 64
    block_size: int | None = None
    planes: tuple[int, ...] = ()

    def inputs(self, arena: Arena, width: int | None = None) -> tuple[torch.Tensor, ...]:
        """Return (page_table, seq_lens, indices, offsets)."""
        width = width or max(self.lengths, default=0) // self.page_size + 1
        shape = torch.Size([len(self.lengths), *self.planes, width])
        counts = [max(map(len, heads)) for heads in zip(*self.chosen, strict=True)]
        indices = [
            [i for own, n in zip(head, counts, strict=True) for i in [*own, *[-1] * (n - len(own))]]
            for head in self.chosen
        ]
        return (
            arena.input("page_table", arena.permutation(shape.numel()).view(shape)),
            arena.input("seq_lens", self.lengths, torch.int32),
            arena.input("indices", indices, torch.int32),
            arena.input("offsets", [0, *itertools.accumulate(counts)], torch.int32),
        )

    def gather(self, kernel: Callable, arena: Arena) -> None:
        inputs: tuple = (*self.inputs(arena), self.page_size, self.block_size)
        pages = arena.output("pages", len(self.chosen), *inputs[0].shape)
        lens = arena.output("lens", *pages.shape[:2])
        expected = reference.gather_kv_pages(*inputs, out=(pages.clone(), lens.clone()))
        returned = kernel(*inputs, out=(pages, lens))
        expect_pages((pages, lens), expected)
        expect_pages(returned, expected)

    def gather_afresh(self, kernel: Callable, arena: Arena) -> None:
        """With no `out`, from int64 and strided inputs, and lengths that the table cannot hold."""
        table, seq_lens, indices, offsets = self.inputs(arena)
        lengths = arena.input("seq_lens", [2**32 + 5, *seq_lens[1:-1].tolist(), -7])
        wide = torch.cat([indices.long(), indices.long() + 2**32], 1)
        wide[:, 0] += 2**32
        strided = arena.input("indices", wide)[:, : indices.shape[1]]
        inputs: tuple = (table, lengths, strided, offsets.long(), self.page_size, self.block_size)
        expect_pages(kernel(*inputs), reference.gather_kv_pages(*inputs))


def expect_pages(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    expect_equal("lens", actual[1], expected[1])
    expect_equal("pages", actual[0], expected[0])


def _slots(kernel: Callable, arena: Arena, rows: int, k: int, page_size: int) -> None:
    table = arena.input("page_table", arena.permutation(rows * 50).view(rows, 50))
    tokens = torch.randint(-9, 50 * page_size + 9, (rows, k), generator=arena.random).clamp(min=-1)
    indices, out = arena.input("token_indices", tokens.int()), arena.output("out", rows, k)
    expected = reference.gather_kv_slots(table, indices, page_size)
    kernel(table, indices, page_size, out=out)
    expect_equal("slots", out, expected)


def _slots_on_paper(kernel: Callable, arena: Arena) -> None:
    """With no `out`: named rows, strides, int64, and pages whose slots do not exist."""
    pages = [[7, -1, 2**25, 2**25 - 1, 99], [3, 4, 5, 6, 99]]
    table = arena.input("page_table", pages, torch.int32)[:, :4]
    tokens = arena.input("token_indices", [[1, 64, 128, 255, 256, 2**32 + 1, -2, 0]] * 4)[:, :7]
    expected = [[193, 256, 320, 447, -1, -1, -1], [449, -1, -1, 2**31 - 1, -1, -1, -1]]
    slots = kernel(table, tokens, table_rows=arena.input("table_rows", [1, 0, 2, -1]))
    expect_equal("slots", slots, table.new_tensor(expected + [[-1] * 7] * 2))


SELECTIONS = {
    "odd indices": Selection([146, 195], [[[2, -1, 0, 2], [4, 3]], [[-1, -1], [3, 3, 1]]]),
    "a page-aligned length": Selection([192], [[[0, 1]], [[2]], [[3]]]),
    "page size 1": Selection([40, 7], [[[2, -1, 0, 2, 39, 40], [6]], [[-1], [7, 0]]], page_size=1),
    "blocks smaller than a page": Selection([200], [[[0, 3, 4, 12, 13]], [[11]]], block_size=16),
    "blocks that straddle pages": Selection([700], [[[1, 6, 7]], [[5, 2]]], block_size=100),
    "many indices": Selection([9000, 0], [[[i * 37 % 150 for i in range(170)], [0]]]),
}
_TABLES_ONLY = {
    "K and V tables": Selection([146, 195], [[[1, 2], [0, 3]], [[0], [1]]], planes=(2,)),
    "a million tokens": Selection([2**20], [[[16383, 4096, 4095, 0, 9000, 16384, 4096]]]),
    "one request with most of the indices": Selection(
        [30_000, 64, 64, 64, 64], [[[i * 37 % 211 for i in range(250)], [0], [], [], [0]]]
    ),
    "a selection too large to sort": Selection(
        [20_000 * 64 - 5, 700], [[[i * 7919 % 21_000 for i in range(9000)], [3, 1]]], planes=(2,)
    ),
    "no requests": Selection([], [[], []]),
}
_THREE_REQUESTS = Selection([146, 195, 70], [[[1, 3], [2], [0]], [[2, 0], [3], [1]]])
CASES = [
    *(Case("gather_kv_pages", name, s.gather) for name, s in (SELECTIONS | _TABLES_ONLY).items()),
    Case("gather_kv_pages", "no out", _THREE_REQUESTS.gather_afresh),
    Case("gather_kv_slots", "worked out on paper", _slots_on_paper),
    *(
        Case(
            "gather_kv_slots", f"{rows} rows, k = {k}", partial(_slots, rows=rows, k=k, page_size=p)
        )
        for rows, k, p in ((3, 2048, 64), (5, 1, 64), (2, 777, 1), (0, 512, 64))
    ),
]

"""Cases for the scores of V4.1's indexer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from nsa_plugin.check.arena import Arena, expect_equal, expect_within
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import fp4_scores as reference

_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_ERROR = 2e-6
"""Of the sum of a score's terms without their signs. Rounding to bf16 anywhere would exceed it."""


def _integers(arena: Arena, bounds: tuple[int, int], *shape: int) -> torch.Tensor:
    return torch.randint(bounds[0], bounds[1] + 1, shape, generator=arena.random)


@dataclass(frozen=True)
class Requests:
    lengths: Sequence[Sequence[int]]
    """For each request, those of its rows."""
    heads: int = 32
    page_size: int = 64
    padding: int = 0
    blocks: int | None = None
    key_exponents: tuple[int, int] = (124, 130)
    query_exponents: tuple[int, int] = (124, 127)
    weights_dtype: torch.dtype = torch.bfloat16
    missing_pages: bool = False
    copies: int = 1
    """On a GPU the requests are repeated, so that a thread block has several."""

    def inputs(self, arena: Arena) -> tuple:
        copies = self.copies if arena.device.type == "cuda" else 1
        lengths = torch.tensor(self.lengths, dtype=torch.int32).repeat(copies, 1)
        cache, table = self._pages(arena, lengths)
        rows = lengths.numel()
        shape = (rows, self.heads + 1, 4)
        scales = torch.exp2(_integers(arena, self.query_exponents, *shape, 1) - 127.0)
        q = _GRID[_integers(arena, (0, 7), *shape, 32)] * arena.normal(*shape, 32).sign() * scales
        weights = arena.normal(rows, self.heads + 3)
        return (
            arena.input("q", q.flatten(2), torch.bfloat16)[:, 1:],
            arena.input("weights", weights, self.weights_dtype)[:, 3:],
            arena.input("cache", cache),
            self.page_size,
            arena.input("page_table", table)[:, :-1],
            arena.input("lengths", lengths.flatten()),
        )

    def _pages(self, arena: Arena, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a cache and its table. Keys that no row sees are NaN, as is the padding."""
        size, requests = self.page_size, len(lengths)
        pages = max([0, *lengths[lengths < 2**30].tolist()]) // size + 2
        table = arena.permutation(requests * (pages + 1)).view(requests, pages + 1)
        codes = _integers(arena, (0, 255), table.numel(), size * 64).byte()
        exponents = _integers(arena, self.key_exponents, requests, (pages + 1) * size, 4).byte()
        for own, seen in zip(exponents, lengths.tolist(), strict=True):
            own[max([0, *seen]) :] = 255
        scales = torch.full((table.numel(), size * 4 + self.padding), 255, dtype=torch.uint8)
        scales[table.flatten().long(), : size * 4] = exponents.view(-1, size * 4)
        if self.missing_pages:
            table[:, :4] = torch.tensor([-1, table.numel(), 2**31 - 1, -(2**31)])
        return torch.cat([codes, scales], 1), table

    def chosen_blocks(self, arena: Arena, lengths: torch.Tensor, width: int) -> torch.Tensor | None:
        """Return blocks in any order: each row's newest, repeats, and some that it cannot see."""
        if self.blocks is None:
            return None
        newest = (lengths.cpu().clamp(0, width)[:, None] - 1) // 8
        blocks = _integers(arena, (0, 2**30), len(lengths), self.blocks + 1) % (newest + 4) - 1
        blocks[:, 1:2] = newest
        blocks[:, 5::97], blocks[:, 6::97], blocks[:, 7::97] = 2**31 - 1, 2**29, -(2**31)
        return arena.input("blocks", blocks, torch.int32)[:, 1:]

    def score(self, kernel: Callable, arena: Arena) -> None:
        inputs = self.inputs(arena)
        q, weights, cache, page_size, table, lengths = inputs
        blocks = self.chosen_blocks(arena, lengths, table.shape[1] * page_size)
        expected = reference.fp4_index_scores(*inputs, blocks=blocks)
        unsigned = cache.clone()
        unsigned[:, : 64 * page_size] &= 0x77
        sizes = reference.fp4_index_scores(
            q.abs(), weights.abs(), unsigned, *inputs[3:], blocks=blocks
        )
        out = arena.output_rows("out", *expected.shape, spare=3, dtype=torch.float32)
        kernel(*inputs, blocks=blocks, out=out)
        fresh = kernel(*inputs, blocks=blocks)
        if blocks is None:
            out, fresh = _seen(out, lengths), _seen(fresh, lengths)
        expect_within("out", out, expected, _ERROR * sizes)
        expect_equal("the result", fresh, out)

    def same_bits(self, kernel: Callable, arena: Arena) -> None:
        """Score each row among all, then among fewer, and then through `blocks`."""
        inputs = self.inputs(arena)
        q, weights, cache, page_size, table, lengths = inputs
        whole = _seen(kernel(*inputs), lengths)
        request_rows = len(q) // len(table)
        for count in (1, 2, 3, 6):
            own = slice(request_rows + 1, request_rows + 1 + count)
            fewer = kernel(q[own], weights[own], cache, page_size, table[1:2], lengths[own])
            expect_equal(f"the result for {count} rows", _seen(fewer, lengths[own]), whole[own])
        order = arena.permutation(whole.shape[1] // 8).to(arena.device)
        chosen = kernel(*inputs, blocks=arena.input("blocks", order.expand(len(q), -1)))
        expect_equal("the blocks' result", chosen, whole.unflatten(1, (-1, 8))[:, order].flatten(1))


def _seen(scores: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Put -inf in place of the scores that are unspecified."""
    column = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(column >= lengths[:, None], -torch.inf)


def _drafts(rows: int, *lengths: int) -> list[list[int]]:
    return [list(range(length, length + rows)) for length in lengths]


_EDGES = [-1, 0, 1, 7, 8, 63, 64, 65, 700, 2**31 - 1]
_FAR_APART = Requests(_drafts(6, 200), key_exponents=(87, 167), query_exponents=(97, 157))
REQUESTS = {
    "every kind of length": Requests([[length] for length in _EDGES]),
    "rows of one request with every kind of length": Requests([_EDGES]),
    "a long row": Requests([[70_001]]),
    "six draft rows": Requests(_drafts(6, 0, 61, 9000)),
    "two rows a request": Requests(_drafts(2, 127, 900)),
    "three rows a request": Requests(_drafts(3, 127, 900)),
    "five rows a request": Requests(_drafts(5, 127, 900)),
    "a prefill": Requests([[(1500 + row) // 2 for row in range(41)]]),
    "many requests": Requests([[0], [300], [0], [9]], copies=150),
    "many requests with drafts": Requests(_drafts(2, -3, 200), copies=200),
    "padded pages of 128": Requests(_drafts(6, 500, 129), page_size=128, padding=512),
    "pages of 24": Requests([[500], [25]], page_size=24, padding=16),
    "pages that are not in the cache": Requests(_drafts(6, 500, 100), missing_pages=True),
    "5 heads": Requests(_drafts(6, 300), heads=5),
    "72 heads": Requests(_drafts(6, 300), heads=72),
    "float32 weights": Requests(_drafts(6, 300), weights_dtype=torch.float32),
    "scales far apart": _FAR_APART,
    "the smallest scales": replace(_FAR_APART, key_exponents=(0, 3), query_exponents=(220, 230)),
    "the largest scales": replace(_FAR_APART, key_exponents=(249, 252), query_exponents=(5, 20)),
    "keys that are NaN": Requests([[300]], key_exponents=(255, 255)),
    "blocks for every kind of length": Requests([[length] for length in _EDGES], blocks=37),
    "2,048 blocks for draft rows": Requests(_drafts(2, 100, 20_000), blocks=2048),
    "blocks for many rows": Requests(_drafts(2, -1, 300), blocks=50, copies=110),
    "blocks of missing pages": Requests([[500]], blocks=99, missing_pages=True, heads=40),
    "one block": Requests([[13]], blocks=1),
    "no blocks": Requests([[13]], blocks=0),
    "no rows": Requests([[]]),
}
_INEXACT = replace(_FAR_APART, lengths=_drafts(19, 40, 600), key_exponents=(115, 135))
CASES = [
    *(Case("fp4_index_scores", name, requests.score) for name, requests in REQUESTS.items()),
    Case("fp4_index_scores", "the same bits in any batch", _INEXACT.same_bits),
]

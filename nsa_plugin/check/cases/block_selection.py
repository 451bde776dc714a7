"""Cases for block selection. Most have small integers, whose sums are exact and often tie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import Arena, expect_equal, expect_within
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import block_selection as reference

_FP8 = torch.float8_e4m3fn
_ERROR, _FP8_ERROR = 1e-6, 1e-3
"""Of a row's highest score. Hopper sums the products of two FP8 operands in about 14 bits."""
Values = Callable[..., torch.Tensor]
"""It takes the arena and a shape."""


def _integers(arena: Arena, *shape: int) -> torch.Tensor:
    return torch.randint(-2, 3, shape, generator=arena.random, dtype=torch.int8).float()


def _zeros(arena: Arena, *shape: int) -> torch.Tensor:
    return torch.zeros(shape)


def _positive(arena: Arena, *shape: int) -> torch.Tensor:
    return _integers(arena, *shape).abs()


def _negative(arena: Arena, *shape: int) -> torch.Tensor:
    return -_positive(arena, *shape)


def _rising(arena: Arena, *shape: int) -> torch.Tensor:
    """Later keys have more ones, so that the best blocks are neighbours."""
    return (torch.arange(128) < torch.linspace(0, 128, shape[0])[:, None]).float()


def _far_apart(arena: Arena, *shape: int) -> torch.Tensor:
    """Each query or key has a scale of its own."""
    exponents = torch.randint(-50, 50, (shape[0], *[1] * (len(shape) - 1)), generator=arena.random)
    return _integers(arena, *shape) * torch.exp2(exponents.float())


def _with_nan(arena: Arena, *shape: int) -> torch.Tensor:
    """A third of the keys have a NaN, and so have all of the first 300."""
    values = _integers(arena, *shape)
    values[::3, 5] = values[:300, 77] = torch.nan
    return values


@dataclass(frozen=True)
class Batch:
    requests: Sequence[tuple[int, int]]
    """The rows of each, and its length."""
    on_gpu: Sequence[tuple[int, int]] = ()
    """Further requests, for which the interpreter is too slow."""
    pooled: bool = False
    k: int = 16
    heads: int = 1
    page_size: int = 128
    block_size: int = 128
    forced: tuple[int, int] = (0, 1)
    dtype: torch.dtype = torch.bfloat16
    queries: Values = _integers
    keys: Values = _integers
    equal_rows: bool = False
    """There is no `cu_rows` then."""
    spare_rows: int = 0
    """So many rows before the first request, and after the last, belong to none."""
    as_served: bool = False
    """There is a token table with named rows, and lengths are strided int64."""
    any_positions: bool = False
    missing_pages: bool = False

    @property
    def op(self) -> str:
        return "select_pooled_blocks" if self.pooled else "select_blocks"

    def inputs(self, arena: Arena) -> dict[str, Any]:
        requests = [*self.requests, *(self.on_gpu if arena.device.type == "cuda" else ())]
        bounds = list(accumulate((rows for rows, _ in requests), initial=self.spare_rows))
        rows, lengths = bounds[-1] + self.spare_rows, [length for _, length in requests]
        keys, table = self._pages(arena, lengths)
        q = self.queries(arena, rows, self.heads + 1, 128)
        named: dict[str, Any] = {
            "q": arena.input("q", q, self.dtype if self.pooled else torch.bfloat16)[:, 1:],
            "keys": arena.input("keys", keys, self.dtype),
            "page_table": arena.input("page_table", table)[:, :-1],
            "cu_rows": None if self.equal_rows else arena.input("cu_rows", bounds, torch.int32),
            "seq_lens": arena.input("seq_lens", lengths, torch.int32),
            "k": self.k,
            "page_size": self.page_size,
        }
        if self.pooled:
            named["block_size"] = self.block_size
        else:
            named["first_blocks"], named["last_blocks"] = self.forced
        if self.as_served:
            slots = table[:, :, None] * self.page_size + torch.arange(self.page_size)
            tokens = slots.flatten(1).flip(0).int()
            both = [(length, len(table) - 1 - index) for index, length in enumerate(lengths)]
            named["seq_lens"], named["table_rows"] = arena.input("lengths and rows", both).T
            named["page_table"] = arena.input("token table", tokens)[:, : -self.page_size - 3]
            named["token_table"] = True
        if self.any_positions:
            positions = torch.randint(-9, max(lengths) + 9, (rows,), generator=arena.random)
            named["positions"] = arena.input("positions", positions)
        return named

    def _pages(self, arena: Arena, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the keys and their table. Page 0, and every key that no row sees, is NaN."""
        key_tokens = self.block_size if self.pooled else 1
        page_keys = self.page_size // key_tokens
        pages = [cdiv(max(length, 0), self.page_size) for length in lengths]
        table = torch.zeros(len(lengths), max(pages, default=0) + 3, dtype=torch.int32)
        keys = torch.full((sum(pages) + 1, page_keys, 128), torch.nan)
        shuffled = (arena.permutation(sum(pages)) + 1).split(pages) if pages else ()
        for listed, own, length in zip(table, shuffled, lengths, strict=True):
            values = self.keys(arena, len(own) * page_keys, 128)
            values[max(length, 0) // key_tokens :] = torch.nan
            listed[: len(own)], keys[own] = own, values.view(len(own), page_keys, 128)
        if self.missing_pages:
            table[:, 1:5] = torch.tensor([-1, len(keys), 2**31 - 1, -(2**31)])
        return keys.view(-1, 1, 128), table

    def exact(self, kernel: Callable, arena: Arena) -> None:
        named = self.inputs(arena)
        expected = getattr(reference, self.op)(**named)
        out = arena.output_rows("out", *expected.shape, spare=3, dtype=torch.int32)
        kernel(**named, out=out)
        expect_equal("out", out, expected)

    def rounded(self, kernel: Callable, arena: Arena) -> None:
        """Only a near tie may go either way."""
        named = self.inputs(arena)
        blocks = kernel(**named)[..., : named.pop("k")]
        scores = (reference.pooled_block_scores if self.pooled else reference.block_scores)(**named)
        missed = reference.shortfall(scores, blocks)
        error = _FP8_ERROR if self.pooled and self.dtype == _FP8 else _ERROR
        bound = error * scores.nan_to_num(0, posinf=0).amax(2)
        expect_within("the shortfall", missed, torch.zeros_like(missed), bound)

    def same_in_any_batch(self, kernel: Callable, arena: Arena) -> None:
        """Select for the last request's rows among all, for every third, and for two as drafts."""
        named = self.inputs(arena)
        whole, (first, end) = kernel(**named), named["cu_rows"][-2:].tolist()
        alone = {name: named[name][-1:] for name in ("page_table", "seq_lens")} | {"cu_rows": None}
        positions = torch.arange(first - end, 0, 3, device=arena.device) + named["seq_lens"][-1]
        for own, given in ((slice(first, end, 3), positions), (slice(end - 2, end), None)):
            fewer = kernel(**named | alone | {"q": named["q"][own], "positions": given})
            expect_equal(f"the result for {fewer.shape[1]} of the rows", fewer, whole[:, own])


def _nearly_tied(arena: Arena, *shape: int) -> torch.Tensor:
    """Keys are one another's permutations. Against a level query only rounding tells them apart."""
    values = arena.normal(128) * torch.exp2(torch.linspace(-7, 6, 128))
    return values[torch.rand(shape, generator=arena.random).argsort()]


def _level(arena: Arena, *shape: int) -> torch.Tensor:
    return arena.normal(*shape[:-1], 1).expand(shape).clone()


def _needles(rows: int) -> Callable[[Callable, Arena], None]:
    """Each pair of a head and a row matches one key. Equal sizes would hide a transposed result."""

    def body(kernel: Callable, arena: Arena) -> None:
        q, keys = torch.eye(128)[: rows * 3].view(rows, 3, 128), torch.zeros(11, 128, 1, 128)
        for pair in range(9):
            keys[pair + 1, 13 * pair, 0, pair] = 1
        found = kernel(
            arena.input("q", q, torch.bfloat16),
            arena.input("keys", keys.flatten(0, 1), torch.bfloat16),
            arena.input("page_table", [list(range(11))], torch.int32),
            None,
            arena.input("seq_lens", [11 * 128]),
            2,
            page_size=128,
        )
        expected = [[[3 * row + head + 1, 10] for row in range(rows)] for head in range(3)]
        expect_equal("the result", found.cpu(), torch.tensor(expected, dtype=torch.int32))

    return body


def _decode(*lengths: int, rows: int = 1) -> list[tuple[int, int]]:
    return [(rows, length) for length in lengths]


_PREFILL = Batch([(3, 2050), (0, 50), (2, 2)], [(700, 2500), (1, 9000), (257, 5000)])
_DECODE = Batch(_decode(2500, 0), _decode(*range(100, 6000, 19)), equal_rows=True)
_ONE = Batch([(1, 2900)], [(70, 20_000)])
_INEXACT = replace(_ONE, queries=Arena.normal, keys=Arena.normal)
_TIED = Batch([(1, 9), (4, 2900)], [(300, 20_000)], k=4, queries=_level, keys=_nearly_tied)
BATCHES = {
    "a prefill": _PREFILL,
    "a prefill, FP8": replace(_PREFILL, dtype=_FP8),
    "decode, with padding": _DECODE,
    "decode as served, FP8": replace(_DECODE, as_served=True, dtype=_FP8),
    "every kind of length": Batch(_decode(-1, 0, 1, 128, 129, 2048, 2049), _decode(2**17 + 1)),
    "draft rows": Batch(_decode(2178, 1, rows=4), _decode(70_001, 2049, rows=4), equal_rows=True),
    "rows that no request owns": replace(_ONE, spare_rows=2),
    "rows with positions of their own": replace(_PREFILL, any_positions=True),
    "three heads": Batch([(1, 2900)], [(200, 4000)], heads=3),
    "more first and last blocks": replace(_ONE, forced=(2, 3), k=9),
    "only forced blocks": replace(_ONE, forced=(1, 2), k=3),
    "pages of 384": replace(_ONE, page_size=384, as_served=True),
    "pages that are not in the cache": replace(
        _ONE, missing_pages=True, queries=_positive, keys=_negative
    ),
    "all scores tie": replace(_ONE, queries=_zeros),
    "later blocks score higher": replace(_ONE, queries=_positive, keys=_rising),
    "scores far apart": replace(_ONE, queries=_far_apart, keys=_far_apart),
    "queries beyond the range of fp16": replace(_ONE, queries=_far_apart, dtype=_FP8),
    "keys that are NaN": replace(_ONE, keys=_with_nan, k=21),
    "keys that are NaN, FP8": replace(_ONE, keys=_with_nan, dtype=_FP8),
    "no rows": Batch([(0, 300)]),
    "no requests": Batch([], spare_rows=1),
}


def _pooled(batch: Batch, **changes: Any) -> Batch:
    usual: dict[str, Any] = {"pooled": True, "k": 512, "heads": 4, "page_size": 64, "block_size": 4}
    return replace(batch, **usual | changes)


_LONG = Batch([(1, 2900)], [(40, 40_000), (1, 150_000)])
POOLED_BATCHES = {
    "a prefill": _pooled(_PREFILL, requests=[(4, 2053), (0, 50), (2, 2)]),
    "a prefill, FP8": _pooled(_PREFILL, dtype=_FP8, k=100),
    "decode, with padding": _pooled(_DECODE),
    "decode as served, FP8": _pooled(_DECODE, as_served=True, dtype=_FP8),
    "every kind of length": _pooled(
        Batch(_decode(-1, 0, 1, 3, 4, 129, 2049, 2051, 2052), _decode(*range(32_764, 32_780, 4)))
    ),
    "three drafts on prefixes of 4 to 7": _pooled(
        Batch(_decode(8, 9, 10, 11, rows=4), equal_rows=True), k=1
    ),
    "draft rows": _pooled(BATCHES["draft rows"], dtype=_FP8),
    "long rows": _pooled(_LONG, dtype=_FP8),
    "few blocks of many": _pooled(_ONE, k=5),
    "the most blocks": _pooled(_LONG, k=2048),
    "rows that no request owns": _pooled(_ONE, spare_rows=2),
    "rows with positions of their own": _pooled(_PREFILL, any_positions=True, k=20),
    "pages of 8 blocks": _pooled(_ONE, page_size=32),
    "pages of 192 blocks of 6": _pooled(_ONE, page_size=1152, block_size=6, k=64, as_served=True),
    "pages that are not in the cache": _pooled(_ONE, missing_pages=True),
    "all scores tie": _pooled(_LONG, queries=_zeros),
    "no product is positive": _pooled(_ONE, queries=_positive, keys=_negative),
    "later blocks score higher": _pooled(_LONG, queries=_positive, keys=_rising),
    "scores far apart": _pooled(_LONG, queries=_far_apart, keys=_far_apart),
    "keys that are NaN": _pooled(_LONG, keys=_with_nan),
    "keys that are NaN, FP8": _pooled(_LONG, keys=_with_nan, dtype=_FP8),
    "no rows": _pooled(Batch([(0, 300)])),
}


def _inexact_cases(label: str, inexact: Batch, tied: Batch) -> list[Case]:
    return [
        Case(inexact.op, f"normal values{label}", inexact.rounded),
        Case(tied.op, f"the same in any batch{label}", tied.same_in_any_batch),
    ]


CASES = [
    *(Case(batch.op, name, batch.exact) for name, batch in BATCHES.items()),
    Case("select_blocks", "as many rows as heads", _needles(3)),
    Case("select_blocks", "one row fewer than heads", _needles(2)),
    *_inexact_cases("", _INEXACT, _TIED),
    *_inexact_cases(", FP8", replace(_INEXACT, dtype=_FP8), replace(_TIED, dtype=_FP8)),
    *(Case(batch.op, name, batch.exact) for name, batch in POOLED_BATCHES.items()),
    *_inexact_cases("", _pooled(_INEXACT), _pooled(_TIED)),
    *_inexact_cases(", FP8", _pooled(_INEXACT, dtype=_FP8), _pooled(_TIED, dtype=_FP8)),
]

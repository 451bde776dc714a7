"""Cases for DeepSeek-V4's attention over a window and compressed tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.reference import window as reference

ERROR = 5e-3
"""Of a head's output, relative to its norm. Rounding it to bf16 alone gives up to 0.002."""
CACHE_SLOTS = 1536
NAN_BYTE = 0xFF
"""This is NaN as e4m3, as an exponent, and twice over as bf16."""


def _everywhere(slots: torch.Tensor) -> None:
    """Leave every entry valid."""


def _nowhere(slots: torch.Tensor) -> None:
    slots[:] = -1


def _holes(slots: torch.Tensor) -> None:
    """A row each: none valid, only the last, a long gap, every other tile, and strays."""
    slots[0], slots[1, :-1], slots[2, 3:-40] = -1, -1, -1
    slots[3, torch.arange(slots.shape[1]) // 32 % 2 == 0] = -1
    slots[4, ::3], slots[4, 1::7], slots[4, 2::11] = CACHE_SLOTS, -(2**31), 2**31 - 1


def _repeats(slots: torch.Tensor) -> None:
    slots[:, ::2] = slots[:, :1]


def _sliding(slots: torch.Tensor) -> None:
    """Rows are neighbours, with the newest token first, and lie across the end of a page."""
    rows, width = slots.shape
    slots[:] = 256 + width // 2 + torch.arange(rows)[:, None] - torch.arange(width)


@dataclass(frozen=True)
class Source:
    """One cache, and how rows select from it."""

    k: int
    page_size: int
    edit: Callable[[torch.Tensor], None] = _everywhere
    lengths: tuple[int, ...] | None = None
    sizes: float = 0
    """Each token's groups of channels are scaled by up to 2 to the power of this, either way."""

    def make(self, name: str, arena: Arena, rows: int, strided: bool) -> CacheRows:
        """Every byte that no row selects is NaN, as are slot 0 and the entries past a length."""
        slots = torch.zeros(rows, self.k, dtype=torch.int32)
        for row in slots:
            row.copy_(arena.permutation(CACHE_SLOTS - 1)[: self.k] + 1)
        self.edit(slots)
        lengths = None
        if self.lengths is not None:
            slots[torch.arange(self.k) >= torch.tensor(self.lengths)[:, None]] = 0
            lengths = arena.input(f"{name}.lengths", self.lengths, torch.int32)
        used = slots[(slots > 0) & (slots < CACHE_SLOTS)].unique().long()
        sizes = self.sizes * (2 * torch.rand(len(used), 8, 1, generator=arena.random) - 1)
        tokens = (arena.normal(len(used), 8, 64) * 2**sizes).flatten(1)
        tokens[5::13, :448] = 0
        page_bytes = cdiv(self.page_size * 584, 576) * 576
        cache = torch.full((CACHE_SLOTS // self.page_size, page_bytes), NAN_BYTE, dtype=torch.uint8)
        reference.write_tokens(cache, self.page_size, used, tokens)
        cache = arena.input(f"{name}.cache", cache)
        slots = arena.input(f"{name}.slots", slots.repeat(1, 1 + strided))[:, : self.k]
        cache = cache[:, : self.page_size * 584] if strided else cache
        return CacheRows(cache, self.page_size, slots, lengths)


WINDOW, RATIO_4 = Source(128, 256, _sliding), Source(512, 64)


@dataclass(frozen=True)
class Batch:
    rows: int
    heads: int
    window: Source = WINDOW
    compressed: Source | None = Source(70, 64)
    scale: float = 0.1
    query_size: float = 1
    sinks: tuple[float, ...] = (7.5, -torch.inf, 3, 0, -4, 10, 5)
    """These repeat over the heads."""
    splits: int | None = None
    strided: bool = False
    give_out: bool = True

    def inputs(self, arena: Arena) -> tuple:
        """Return (q, window, compressed, sinks, scale). Strided, q has more heads, of NaN."""
        q = torch.full((self.rows, self.heads + 3 * self.strided, 512), torch.nan)
        q[:, : self.heads] = arena.normal(self.rows, self.heads, 512) * self.query_size
        return (
            arena.input("q", q.bfloat16())[:, : self.heads],
            self.window.make("window", arena, self.rows, self.strided),
            self.compressed and self.compressed.make("compressed", arena, self.rows, self.strided),
            arena.input("sinks", (self.sinks * self.heads)[: self.heads], torch.float32),
            self.scale,
        )

    def attend(self, kernel: Callable, arena: Arena) -> None:
        inputs, options = self.inputs(arena), {"splits": self.splits} if self.splits else {}
        out = arena.output_rows("out", self.rows, self.heads, 512, spare=8 * self.strided)
        result = kernel(*inputs, **options, out=out if self.give_out else None)
        expect_close("the result", result, reference.window_sparse_attention(*inputs), ERROR)
        if self.give_out:
            expect_equal("out", out, result)


def _nan_query(kernel: Callable, arena: Arena) -> None:
    """The first row has no valid entry, and the second has two."""
    q, *others = Batch(5, 8, Source(64, 256, _holes), Source(64, 2, _holes)).inputs(arena)
    q = q.clone()
    q[:2] = torch.nan
    result, expected = kernel(q, *others), reference.window_sparse_attention(q, *others)
    expect_equal("the empty row", result[0], torch.zeros_like(result[0]))
    expect_close("the result", result, expected, ERROR)


def _outlier(kernel: Callable, arena: Arena) -> None:
    """One token is 1e7 times the rest. Odd heads give it no weight, and even heads all."""
    q, window, *others = Batch(1, 16, scale=0.05).inputs(arena)
    q, window = q.clone(), window._replace(cache=window.cache.clone())
    q[:, 0::2] += 0.25
    q[:, 1::2] -= 0.25
    huge = q.new_full((1, 512), 1e7)
    reference.write_tokens(window.cache, window.page_size, window.slots[0, 70:71].long(), huge)
    expected = reference.window_sparse_attention(q, window, *others)
    expect_close("the result", kernel(q, window, *others), expected, ERROR)


def _nan_next_door(kernel: Callable, arena: Arena) -> None:
    """The middle row selects slot 0, which is NaN. Its own result is not judged."""
    q, window, *others = Batch(3, 8).inputs(arena)
    window = window._replace(slots=window.slots.clone())
    window.slots[1, 5] = 0
    expected = reference.window_sparse_attention(q, window, *others)
    expect_close("the other rows", kernel(q, window, *others)[::2], expected[::2], ERROR)


def _far_slots(kernel: Callable, arena: Arena) -> None:
    """The two slots lie just past 2^31 and 2^32 bytes. The rest is never touched."""
    cache = torch.empty(28_681, 149_760, dtype=torch.uint8, device=arena.device)
    slots = arena.input("slots", [[14_340 * 256 + 3, 28_680 * 256 + 255]], torch.int32)
    reference.write_tokens(cache, 256, slots[0].long(), arena.normal(2, 512).to(arena.device))
    q, sinks = arena.input("q", arena.normal(1, 8, 512).bfloat16()), arena.input("sinks", [0.0] * 8)
    rows = CacheRows(cache, 256, slots, None)
    expected = reference.window_sparse_attention(q, rows, rows, sinks, 0.02)
    expect_close("the result", kernel(q, rows, rows, sinks, 0.02), expected, ERROR)


def _alone_or_not(kernel: Callable, arena: Arena) -> None:
    """Alone, the row also has narrower tables."""
    batch = Batch(9, 16, replace(WINDOW, lengths=(60,) * 9), Source(192, 2, lengths=(70,) * 9))
    q, window, compressed, *others = batch.inputs(arena)
    together = kernel(q, window, compressed, *others, splits=2)
    own = [
        rows._replace(slots=rows.slots[7:8, :width], lengths=rows.lengths[7:8])
        for rows, width in ((window, 64), (compressed, 128))
    ]
    inputs: tuple = (q[7:8], *own, *others)
    alone = kernel(*inputs, splits=2)
    expect_close("the row alone", alone, reference.window_sparse_attention(*inputs), ERROR)
    expect_equal("the row among others", together[7:8], alone)


_HOLES = (Source(128, 256, _holes), Source(200, 64, _holes))
BATCHES = {
    "ratio 4": Batch(2, 16, compressed=RATIO_4),
    "ratio 128, in a table wider than its lengths": Batch(
        3, 8, compressed=Source(1280, 2, lengths=(1, 64, 161))
    ),
    "a window alone, and no out": Batch(3, 8, compressed=None, give_out=False),
    "a request of 3 tokens": Batch(
        3,
        16,
        replace(WINDOW, lengths=(1, 2, 3)),
        Source(64, 64, _nowhere, lengths=(1, 1, 1)),
    ),
    "lengths of none, and out of range": Batch(
        4, 8, replace(WINDOW, lengths=(0, -5, 2**31 - 1, 0)), Source(40, 3, lengths=(0, 41, -1, 33))
    ),
    "long tables": Batch(2, 8, Source(300, 256), Source(1100, 2)),
    "strided arguments": Batch(3, 16, strided=True),
    "21 heads": Batch(2, 21),
    "one head and one entry": Batch(1, 1, Source(1, 1), None),
    "no entries": Batch(2, 16, Source(0, 256), Source(0, 64)),
    "no rows": Batch(0, 16),
    "skipped entries": Batch(5, 16, *_HOLES),
    "repeated entries": Batch(2, 8, Source(64, 256, _repeats), Source(64, 64, _repeats), 0.02),
    "scores near 200": Batch(2, 16, scale=3),
    "sinks far above the scores": Batch(2, 8, sinks=(30, 60, -1e30)),
    "queries above fp16's range": Batch(2, 16, scale=1e-7, query_size=1e6),
    "queries below fp16's range": Batch(2, 16, scale=1e5, query_size=1e-6),
    "tokens of many sizes": Batch(2, 16, replace(WINDOW, sizes=7), Source(70, 64, sizes=7), 0.002),
}
BODIES: dict[str, Callable[[Callable, Arena], None]] = {
    **{name: batch.attend for name, batch in BATCHES.items()},
    "a query of NaN": _nan_query,
    "one token 1e7 times the others": _outlier,
    "NaN in a neighbour's token": _nan_next_door,
    "slots past 4 GiB": _far_slots,
}
_OP = "window_sparse_attention"
CASES = [
    *(Case(_OP, name, body) for name, body in BODIES.items()),
    *(
        Case(_OP, f"{splits} splits", Batch(5, heads, *_HOLES, splits=splits).attend)
        for splits, heads in ((1, 16), (2, 8), (4, 16), (8, 16), (16, 8))
    ),
    Case(_OP, "a row alone or among others", _alone_or_not),
    *(Case("window_prefill_attention", name, body) for name, body in BODIES.items()),
    *(
        Case("window_prefill_attention", f"11 rows of {heads} heads", Batch(11, heads).attend)
        for heads in (8, 16)
    ),
]

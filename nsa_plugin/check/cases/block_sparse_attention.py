"""Cases for block-sparse grouped-query attention."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import block_sparse_attention as reference

ERROR = 6e-3
"""Of a head's norm. Rounding the probabilities and the result to bf16 gives about 2e-3."""
_GATHERING = ["blocks", "page_table", "cu_rows", "seq_lens", "table_rows", "token_table"]
_GATHERING += ["block_size", "page_size"]


class Shape(NamedTuple):
    group: int
    kv_heads: int
    width: int
    block_size: int
    page_size: int
    selected: int


MINIMAX = Shape(group=8, kv_heads=1, width=128, block_size=128, page_size=128, selected=16)
QWEN = Shape(group=6, kv_heads=1, width=256, block_size=4, page_size=64, selected=513)


@dataclass(frozen=True)
class Batch:
    shape: Shape
    requests: Sequence[tuple[int, int]]
    """Each one's rows, and its length."""
    fp8: bool = False
    growth: int = 1
    """On a GPU each request has so many times its rows, which reaches the kernels for prefill."""
    noise: Sequence[float] = (1.0,)
    """How far a row's choice strays from its request's. Runs of 100 rows take these in turn."""
    as_served: bool = False
    """The table has a slot for each token and rows in any order, and the lengths are int64."""
    equal_rows: bool = False
    padding_rows: int = 0
    odd_entries: bool = False
    sizes: tuple[float, float] = (1.0, 1.0)
    """Those of the queries and of the values."""

    def arguments(self, arena: Arena) -> dict[str, Any]:
        shape, growth = self.shape, self.growth if arena.device.type == "cuda" else 1
        counts = [rows * growth for rows, _ in self.requests]
        lengths = [length + rows * (growth - 1) for rows, length in self.requests]
        rows, heads = sum(counts) + self.padding_rows, shape.group * shape.kv_heads
        q = arena.normal(rows, heads + 1, shape.width) * self.sizes[0]
        table, k_cache, v_cache = self._cache(arena, lengths)
        blocks = self._blocks(arena, counts, lengths)
        cu_rows = arena.input("cu_rows", [0, *itertools.accumulate(counts)], torch.int32)
        arguments = {
            "q": arena.input("q", q, torch.bfloat16)[:, 1:],
            "k_cache": k_cache,
            "v_cache": v_cache,
            "blocks": arena.input("blocks", blocks, torch.int32)[..., :-1],
            "cu_rows": None if self.equal_rows else cu_rows,
            "scale": 2 * shape.width**-0.5 / self.sizes[0],
            "block_size": shape.block_size,
            "page_size": shape.page_size,
            **self._requests(arena, table, lengths),
        }
        return arguments | ({"k_scale": 0.75, "v_scale": 3.0} if self.fp8 else {})

    def _cache(self, arena: Arena, lengths: list[int]) -> tuple[torch.Tensor, ...]:
        """Return a table and both caches. Page 0 and the tokens past each length are NaN."""
        size, token = self.shape.page_size, (self.shape.kv_heads, self.shape.width)
        owned = [cdiv(length, size) for length in lengths]
        order = (arena.permutation(sum(owned)) + 1).split(owned)
        table = torch.zeros(len(lengths), max([0, *owned]) + 2, dtype=torch.int32)
        caches = torch.full((2, (sum(owned) + 1) * size, *token), torch.nan)
        for row, pages, length in zip(table, order, lengths, strict=True):
            row[: len(pages)] = pages
            slots = (pages[:, None].long() * size + torch.arange(size)).flatten()[:length]
            caches[:, slots] = arena.normal(2, length, *token)
        if self.odd_entries:
            table[:, 1:5] = torch.tensor([-1, sum(owned) + 1, 2**31 - 1, -(2**31)])
        dtype = torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        # The values have a stride of their own.
        values = torch.nn.functional.pad(caches[1] * self.sizes[1], (0, 16), value=torch.nan)
        k_cache = arena.input("k_cache", caches[0].to(dtype))
        return table, k_cache, arena.input("v_cache", values.to(dtype))[..., :-16]

    def _blocks(self, arena: Arena, counts: list[int], lengths: list[int]) -> torch.Tensor:
        """Return blocks in any order. A row has its own, and may have some that it cannot see."""
        _, kv_heads, _, size, _, selected = self.shape
        chosen = []
        for count, length in zip(counts, lengths, strict=True):
            candidates, nth = (
                max(cdiv(length, size) + 2, selected + 1),
                torch.arange(count)[:, None],
            )
            noise = torch.tensor(self.noise)[nth // 100 % len(self.noise)]
            scores = arena.normal(kv_heads, count, candidates) * noise
            scores += arena.normal(kv_heads, 1, candidates) * (1 - noise)
            ahead = torch.arange(candidates) - (length - count + nth) // size
            scores += 100 * (ahead == 0) - 100 * (ahead > 1)
            best = scores.topk(selected + 1)
            blocks = best.indices.masked_fill(best.values < -50, -1)
            blocks[..., :-1] = blocks[..., arena.permutation(selected)]
            chosen.append(blocks)
        blocks = torch.cat([*chosen, torch.zeros(kv_heads, self.padding_rows, selected + 1)], 1)
        blocks = blocks.long()
        if self.odd_entries:
            blocks[..., 1::9], blocks[..., 2::9], blocks[..., 3::9] = 2**31 - 1, 2**30, -(2**31)
            blocks[:, 1::5] = -1
        return blocks

    def _requests(self, arena: Arena, table: torch.Tensor, lengths: list[int]) -> dict[str, Any]:
        if not self.as_served:
            return {
                "page_table": arena.input("page_table", table)[:, :-1],
                "seq_lens": arena.input("seq_lens", lengths, torch.int32),
            }
        size, order = self.shape.page_size, arena.permutation(len(table)).long()
        slots = (table[..., None] * size + torch.arange(size, dtype=torch.int32)).flatten(1)
        return {
            "page_table": arena.input("page_table", slots[order.argsort()]),
            "seq_lens": arena.input("seq_lens", torch.tensor(lengths).repeat_interleave(3))[::3],
            "table_rows": arena.input("table_rows", order.repeat_interleave(2))[1::2],
            "token_table": True,
        }

    def attend(self, kernel: Callable, arena: Arena) -> None:
        arguments = self.arguments(arena)
        out = arena.output_rows("out", *arguments["q"].shape, spare=8)
        gathered = arena.output("gathered", *arguments["blocks"].shape)
        kernel(**arguments, gathered=gathered, out=out)
        expect_close("out", out, reference.block_sparse_attention(**arguments), ERROR)
        expect_equal("gathered", gathered, expected_slots(arguments))
        if arena.device.type == "cuda":
            expect_equal("a second run's result", kernel(**arguments), out)

    def same_bits(self, kernel: Callable, arena: Arena) -> None:
        """Attend for the whole batch, then for a later chunk of a request, then for one row."""
        arguments = self.arguments(arena)
        whole = kernel(**arguments, invariant=True)
        first, end = arguments["cu_rows"][1:3].tolist()
        for start, stop in (((first + end) // 2, end), (first + 1, first + 2)):
            alone = {
                "q": arguments["q"][start:stop],
                "blocks": arguments["blocks"][:, start:stop],
                "page_table": arguments["page_table"][1:2],
                "cu_rows": None,
                "seq_lens": arguments["seq_lens"][1:2] - (end - stop),
            }
            result = kernel(**arguments | alone, invariant=True)
            expect_equal(f"the result for {stop - start} rows", result, whole[start:stop])
        expect_close("the result", whole, reference.block_sparse_attention(**arguments), ERROR)


def expected_slots(arguments: dict[str, Any]) -> torch.Tensor:
    needed = {name: arguments[name] for name in _GATHERING if name in arguments}
    return reference.gather_block_slots(**needed, cache_slots=len(arguments["k_cache"]))


def _needles(shape: Shape, rows: int) -> Callable[[Callable, Arena], None]:
    """Each row and KV head selects another block, whose values are all the block's number."""

    def body(kernel: Callable, arena: Arena) -> None:
        tokens = cdiv((rows * shape.kv_heads + 1) * shape.block_size, 128) * 128
        arguments = Batch(shape._replace(selected=1), [(rows, tokens)]).arguments(arena)
        numbers = (torch.arange(tokens) // shape.block_size)[:, None, None]
        values = numbers.expand(-1, shape.kv_heads, shape.width).bfloat16()
        needles = arena.permutation(rows * shape.kv_heads).view(shape.kv_heads, rows)
        arguments |= {
            "k_cache": arena.input("keys", arena.normal(*values.shape), torch.bfloat16),
            "v_cache": arena.input("values", values),
            "blocks": arena.input("needles", needles[..., None]),
            "page_table": arena.input("table", torch.arange(tokens // shape.page_size)[None].int()),
        }
        found = needles.T.repeat_interleave(shape.group, 1)[..., None].expand(-1, -1, shape.width)
        expect_close("the needles", kernel(**arguments), found.double().to(arena.device), ERROR)

    return body


def _family(shape: Shape, few: int, context: int) -> dict[str, Batch]:
    """`few` blocks keep the interpreter quick, and `context` has several times as many."""
    small = shape._replace(selected=few)
    prefill = Batch(small, [(2, context), (0, 70), (1, 1)], growth=1800, noise=(*[0.05] * 5, 1.0))
    drafts = [(4, context + 1), (4, 1), (4, 6)]
    return {
        "lengths 1, 129 and 2,049": Batch(shape, [(1, 1), (1, 129), (1, 2049)]),
        "three requests in a graph for four": Batch(
            small, [(1, context), (1, 5), (1, 300), (1, 0)], equal_rows=True, as_served=True
        ),
        "draft rows, FP8": Batch(small, drafts, fp8=True, equal_rows=True, as_served=True),
        "prefill, and rows that no request owns": replace(prefill, padding_rows=2),
        "prefill, FP8": replace(prefill, fp8=True, as_served=True),
        "two KV heads of 12 heads": replace(prefill, shape=small._replace(group=12, kv_heads=2)),
        "21 heads to a KV head, FP8": replace(prefill, shape=small._replace(group=21), fp8=True),
        "entries outside the request and the cache": replace(prefill, odd_entries=True),
        "huge queries, FP8": replace(prefill, fp8=True, sizes=(1e12, 50.0)),
        "huge values": replace(prefill, sizes=(1e-4, 1e30)),
        "tiny values": replace(prefill, sizes=(1.0, 1e-25)),
        "no blocks": Batch(shape._replace(selected=0), [(2, 9)]),
        "no rows": Batch(small, [(0, 9)]),
    }


_FAMILIES = {"MiniMax": _family(MINIMAX, 4, 1500), "Qwen": _family(QWEN, 65, 1100)}
_OTHER = Batch(Shape(5, 2, 128, 24, 48, 9), [(3, 700)], growth=1500, noise=(0.05,))
BATCHES = {
    **{f"{family}, {name}": b for family, own in _FAMILIES.items() for name, b in own.items()},
    "blocks of 24": _OTHER,
    "one head, and blocks of 256, FP8": replace(
        _OTHER, shape=Shape(1, 1, 128, 256, 256, 2), fp8=True
    ),
    "2,054 single tokens": Batch(QWEN._replace(block_size=1, selected=2054), [(1, 3000)], fp8=True),
    "no requests": Batch(MINIMAX, [], padding_rows=1),
}
_CHUNKED = [(1, 200), (3, 1500)]
_OP = "block_sparse_attention"
CASES = [
    *(Case(_OP, name, batch.attend) for name, batch in BATCHES.items()),
    *(
        Case(_OP, f"{family}, needles for {rows} rows of 3 KV heads", _needles(wide, rows))
        for family, shape in (("MiniMax", MINIMAX), ("Qwen", QWEN))
        for wide in [shape._replace(kv_heads=3)]
        for rows in (3, 2)
    ),
    Case(
        _OP,
        "MiniMax, the same bits in any batch",
        Batch(MINIMAX._replace(selected=4), _CHUNKED, growth=600).same_bits,
    ),
    Case(
        _OP,
        "Qwen, the same bits in any batch",
        Batch(QWEN._replace(selected=128), _CHUNKED, True, 300, noise=(0.05,)).same_bits,
    ),
]

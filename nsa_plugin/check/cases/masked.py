"""Cases for prefill attention under a top-k mask."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.check.cases.sparse_mla import sink_options
from nsa_plugin.reference import attention as reference

ERROR = 7e-3
"""Of a head's output, relative to its norm. Probabilities and the output are rounded to bf16."""
WIDTHS = {"V3.2": (192, 128), "GLM": (256, 256)}


class Request(NamedTuple):
    new: int
    total: int
    poisoned: bool = False
    """Its keys and values are NaN, and its own result is not judged."""


@dataclass(frozen=True)
class Prefill:
    requests: Sequence[Request]
    top_k: int
    heads: int = 2
    scale: float = 0.1
    query_size: float = 1
    value_size: float = 1
    recent: int | None = None
    """Choose only among so many of the latest tokens."""
    strays: bool = False
    padding: int = 0
    """Queries after the last request."""
    strided: bool = False
    plain_call: bool = False
    """Give neither `max_seqlen_k` nor `out`."""
    sink_size: float | None = None

    def _indices(self, arena: Arena) -> torch.Tensor:
        rows, first_key = [], 0
        for new, total, _ in self.requests:
            for seen in range(total - new + 1, total + 1):
                reach = min(seen, self.recent or seen)
                own = first_key + seen - 1 - arena.permutation(reach)[: self.top_k]
                rows.append(torch.nn.functional.pad(own, (0, self.top_k - len(own)), value=-1))
            first_key += total
        rows += [torch.zeros(self.top_k, dtype=torch.int32)] * self.padding
        indices = torch.stack(rows) if rows else torch.zeros(0, self.top_k, dtype=torch.int32)
        if self.strays:
            anywhere = torch.randint(-9, first_key + 9, indices.shape, generator=arena.random)
            indices[:, ::3], indices[:, 1::5] = anywhere[:, ::3], indices[:, 2:3]
            indices[:, 4], indices[:, 7], indices[::17] = -(2**31), 2**31 - 1, -1
        return indices

    def inputs(self, arena: Arena, widths: tuple[int, int]) -> tuple[torch.Tensor, ...]:
        """Return (q, k, v, indices, cu_seqlens_q, cu_seqlens_k)."""
        indices = self._indices(arena)
        query_bounds = [0, *itertools.accumulate(request.new for request in self.requests)]
        key_bounds = [0, *itertools.accumulate(request.total for request in self.requests)]
        q = (arena.normal(len(indices), self.heads, widths[0]) * self.query_size).bfloat16()
        kv = arena.normal(key_bounds[-1], self.heads, sum(widths)).bfloat16()
        kv[..., widths[0] :] *= self.value_size
        for request, start in zip(self.requests, key_bounds, strict=False):
            if request.poisoned:
                kv[start : start + request.total] = torch.nan
        if self.strided:
            q = arena.input("q", q.transpose(0, 1)).transpose(0, 1)
            k, v = arena.input("kv", kv).split(widths, 2)
            indices = arena.input("indices", indices.repeat(1, 2))[:, : self.top_k]
        else:
            q, indices = arena.input("q", q), arena.input("indices", indices)
            k, v = map(arena.input, "kv", kv.split(widths, 2))
        cu_seqlens_q = arena.input("cu_seqlens_q", query_bounds, torch.int32)
        return q, k, v, indices, cu_seqlens_q, arena.input("cu_seqlens_k", key_bounds, torch.int32)

    def attend(self, kernel: Callable, arena: Arena, widths: tuple[int, int]) -> None:
        inputs: tuple = (*self.inputs(arena, widths), self.scale)
        sinks: dict = sink_options(arena, self.heads, self.sink_size)
        if self.plain_call:
            result = kernel(*inputs, **sinks)
        else:
            shape = (len(inputs[0]), self.heads, widths[1])
            out = arena.output_rows("out", *shape, spare=8 * self.strided)
            longest = max((request.total for request in self.requests), default=0)
            result = kernel(*inputs, max_seqlen_k=longest, out=out, **sinks)
            expect_equal("out", out, result)
        poisoned = [request.poisoned for request in self.requests for _ in range(request.new)]
        rows = [row for row, skip in enumerate(poisoned + [False] * self.padding) if not skip]
        expected = reference.masked_attention(*inputs, rows=rows, **sinks)
        expect_close("the result", result[rows], expected, ERROR)


PREFILLS = {
    "one fresh request": Prefill([Request(300, 300)], 64, heads=5),
    "one token on a long prefix, beside a fresh request": Prefill(
        [Request(1, 5000), Request(2049, 2049)], 128, heads=1
    ),
    "a full selection on a prefix of 33,000": Prefill([Request(3, 33_003)], 2048, heads=1),
    "first tiles that hold none of a query's tokens": Prefill([Request(130, 1500)], 16, recent=40),
    "chunks that end on a tile": Prefill(
        [Request(128, 256), Request(0, 50), Request(64, 64), Request(1, 1)], 32, plain_call=True
    ),
    "stray and repeated entries": Prefill([Request(70, 200), Request(90, 90)], 48, strays=True),
    "NaN in the neighbours": Prefill(
        [Request(5, 9, True), Request(40, 75), Request(30, 200, True), Request(3, 3)], 32
    ),
    "strided arguments, and padding rows": Prefill(
        [Request(20, 150)], 32, heads=3, padding=140, strided=True
    ),
    "scores near 200": Prefill([Request(40, 400)], 200, scale=5),
    "scores near 2**29": Prefill([Request(40, 400)], 200, scale=1e6, query_size=10),
    "scores above 2**31": Prefill([Request(40, 400)], 200, scale=1e6, query_size=2**10),
    "values near 1e30": Prefill([Request(4, 40)], 20, value_size=1e30),
    "values near 1e-30": Prefill([Request(4, 40)], 20, value_size=1e-30),
    "sinks": Prefill([Request(70, 200), Request(9, 9)], 48, heads=5, strays=True, sink_size=5),
    "sinks, and padding rows": Prefill([Request(4, 140)], 32, padding=5, sink_size=4),
    "sinks far above the scores": Prefill([Request(4, 40)], 20, sink_size=40),
    "no entries": Prefill([Request(4, 9)], 0),
    "no requests": Prefill([], 16),
}
CASES = [
    Case("masked_attention", f"{name}, {model}", partial(prefill.attend, widths=widths))
    for name, prefill in PREFILLS.items()
    for model, widths in WIDTHS.items()
]

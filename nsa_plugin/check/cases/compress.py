"""Cases for the compressor: any split into steps must equal one stateless float64 pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import Arena, expect_close, expect_equal, expect_within
from nsa_plugin.check.cases.case import Case
from nsa_plugin.kernels.compress import TOKEN_BYTES
from nsa_plugin.kernels.compress.plan import CompressPlan, plan_compress
from nsa_plugin.reference import compress as reference

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}


class Step(NamedTuple):
    """The new tokens of each request, and how many it keeps: all by default, 0 to end it."""

    new: Sequence[int]
    keep: Sequence[int | None] | None = None


def paged_plan(plan: CompressPlan, decode: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Restate a plan in SGLang's byte layout. Rings must start and end on a group boundary."""

    def slot(rows: torch.Tensor, back: int = 0) -> torch.Tensor:
        return rows[:, 4] + (rows[:, 2] - back).clamp(min=0) % plan.ring_size

    def pack(rows: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        return torch.stack(columns, 1).masked_fill(rows[:, 2:3] < 0, -1).view(torch.uint8)

    rows = plan.write if decode else plan.compress
    second = slot(rows) if decode else rows[:, 0] | rows[:, 3] << 16
    pages = slot(rows, plan.ratio) // plan.ratio, slot(rows) // plan.ratio
    groups = pack(rows, rows[:, 2] + 1, second, *pages)
    return groups, None if decode else pack(plan.write, plan.write[:, 0], slot(plan.write))


def random_weights(
    arena: Arena, ratio: int, head: int, positions: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (ape, norm_weight, freqs_cis)."""
    angles = arena.normal(positions, 32) * 3
    return (
        arena.input("ape", arena.normal(ratio, head * (2 if ratio == 4 else 1))),
        arena.input("norm_weight", 1 + arena.normal(head) / 4),
        arena.input("freqs_cis", torch.polar(torch.ones_like(angles), angles)),
    )


def cache_shape(ratio: int, head: int, slots: int) -> tuple[int, int, int]:
    """Return the pages, the bytes of a page and the page size that SGLang would use."""
    page_size = 256 // ratio
    size = page_size * TOKEN_BYTES[head]
    return slots // page_size + 1, size if head == 128 else cdiv(size, 576) * 576, page_size


@dataclass(frozen=True)
class Trace:
    """Requests that advance in steps, over state that starts as NaN."""

    ratio: int
    head: int
    steps: Sequence[Step]
    ring_size: int | None = None
    dtype: torch.dtype = torch.float32
    padding: int | None = None
    """NaN tokens after the real ones. With any, or 0, the plan is made without the host."""
    eps: float | None = None
    give_out: bool = True
    invariant: bool = False

    def _options(self) -> dict:
        return {} if self.eps is None else {"eps": self.eps}

    def rows(self, kernel: Callable, arena: Arena) -> None:
        self._run(self._step_to_rows, kernel, arena)

    def cached(self, kernel: Callable, arena: Arena) -> None:
        self._run(self._step_to_cache, kernel, arena)

    def _run(self, step: Callable, kernel: Callable, arena: Arena) -> None:
        requests, width = len(self.steps[0].new), self.head * (4 if self.ratio == 4 else 2)
        ring = self.ring_size or (8 if self.ratio == 4 else 128)
        weights = random_weights(arena, self.ratio, self.head, sum(max(s.new) for s in self.steps))
        state = arena.output("state", (requests + 1) * ring, width, dtype=self.dtype)
        bases = arena.input("state_bases", (arena.permutation(requests) + 1) * ring)
        history = [state[:0]] * requests
        for new, keep in self.steps:
            fresh = (arena.normal(sum(new), width) * 2).to(state).split(list(new))
            whole = [torch.cat(pair) for pair in zip(history, fresh, strict=True)]
            expected = [
                reference.compress_sequence(tokens, *weights, **self._options())[
                    len(old) // self.ratio :
                ]
                for old, tokens in zip(history, whole, strict=True)
            ]
            unused = state.new_full((self.padding or 0, width), torch.nan)
            kv_score = arena.input("kv_score", torch.cat([*fresh, unused]))
            plan = plan_compress(
                arena.input("seq_lens", [len(tokens) for tokens in whole]),
                arena.input("extend_lens", new),
                bases,
                self.ratio,
                ring_size=ring,
                num_tokens=None if self.padding is None else len(kv_score),
            )
            decode = set(new) == {1} and self.padding is None
            step(kernel, arena, kv_score, state, plan, weights, torch.cat(expected), decode)
            expect_equal("the spare ring", state[:ring], torch.full_like(state[:ring], torch.nan))
            history = [
                tokens if kept is None else tokens[: kept and len(old) + kept]
                for old, tokens, kept in zip(history, whole, keep or [None] * requests, strict=True)
            ]

    def _step_to_rows(
        self,
        kernel: Callable,
        arena: Arena,
        kv_score: torch.Tensor,
        state: torch.Tensor,
        plan: CompressPlan,
        weights: tuple,
        expected: torch.Tensor,
        decode: bool,
    ) -> None:
        out = arena.output("out", len(plan.compress), self.head, dtype=self.dtype)
        if self.give_out:
            returned = kernel(kv_score, state, plan, *weights, **self._options(), out=out)
            expect_equal("the result", returned, out)
        else:
            out = kernel(kv_score, state, plan, *weights, **self._options())
            expect_equal("the result", out, out.to(self.dtype))
        expect_close("rows", out[: len(expected)], expected, TOLERANCE[self.dtype])
        expect_equal("padding rows", out[len(expected) :], torch.zeros_like(out[len(expected) :]))

    def _step_to_cache(
        self,
        kernel: Callable,
        arena: Arena,
        kv_score: torch.Tensor,
        state: torch.Tensor,
        plan: CompressPlan,
        weights: tuple,
        expected: torch.Tensor,
        decode: bool,
    ) -> None:
        *shape, page_size = cache_shape(self.ratio, self.head, len(kv_score))
        cache = arena.output("cache", *shape, dtype=torch.uint8)
        before = cache.clone()
        out_loc = arena.input("out_loc", arena.permutation(len(kv_score)), torch.int64)
        mailbox = arena.output("mailbox", 8 * self.head).zero_()
        mail = {} if self.eps is None else {"mailbox": mailbox}  # stock's kernel takes neither
        kernel(
            kv_score,
            state,
            *paged_plan(plan, decode),
            reference.bias_as_loaded(weights[0]),
            *weights[1:],
            out_loc,
            cache,
            ratio=self.ratio,
            page_size=page_size,
            disjoint=plan.disjoint,
            **self._options(),
            **mail,
            **{"invariant": True} if self.invariant else {},
        )
        expect_equal("the mailbox", mailbox, torch.zeros_like(mailbox))
        written = out_loc[plan.compress[: len(expected), 0]]
        rows, _ = reference.read_cache(cache, written, self.head, page_size)
        cached = reference.as_cached(expected)
        expect_within("cached rows", rows, cached, reference.cache_step(cached))
        if len(expected):
            expect_close("cached rows", rows, cached, 0.04)
        others = out_loc[~torch.isin(out_loc, written)]
        untouched = (reference.read_cache(c, others, self.head, page_size) for c in (cache, before))
        expect_equal("other cache slots", *(values for values, _ in untouched))


def _decodes(count: int, requests: int) -> list[Step]:
    return [Step([1] * requests)] * count


_AS_SERVED = {
    "ratio 4, ragged prefill, then decode": Trace(4, 512, [Step([11, 3, 8]), *_decodes(4, 3)]),
    "ratio 4, indexer head, chunks": Trace(4, 128, [Step([11, 5]), Step([2, 14]), *_decodes(3, 2)]),
    "ratio 4, rollback": Trace(4, 128, [Step([6]), Step([4], [1]), Step([4], [2]), Step([4])], 16),
    "ratio 128, prefill, then decode": Trace(128, 512, [Step([126, 255]), *_decodes(2, 2)]),
    "ratio 128, rollback": Trace(
        128, 512, [Step([126]), Step([4], [1]), Step([4])], 256, padding=0
    ),
}
_OURS = {
    "ratio 4, head 256, bfloat16": Trace(4, 256, [Step([9, 2]), Step([3, 7])], 11, torch.bfloat16),
    "ratio 128, bfloat16": Trace(128, 128, [Step([100]), Step([160])], dtype=torch.bfloat16),
    "ratio 4, the least ring": Trace(4, 128, [Step([6]), Step([4], [1]), *_decodes(2, 1)], 10),
    "ratio 128, the least ring": Trace(128, 256, [Step([126]), Step([4], [1]), Step([1])], 130),
    "ratio 128, many groups": Trace(128, 128, [Step([128, 0, 4500])], padding=0),
    "nothing to compress": Trace(4, 128, _decodes(1, 32)),
    "a tiny batch in a big buffer": Trace(4, 128, [Step([6, 6])], padding=2036),
    "a reused slot": Trace(128, 128, [Step([200], [0]), *(Step([n]) for n in (3, 1, 125, 130))]),
}
_LARGE_EPS = {
    "ratio 4, a large eps": Trace(4, 128, [Step([9, 4])], eps=0.7, give_out=False),
    "ratio 128, a large eps": Trace(128, 512, [Step([127]), Step([1])], eps=0.7, give_out=False),
}
_INVARIANT = {
    f"{name}, invariant": replace(trace, invariant=True)
    for name, trace in _AS_SERVED.items()
    if "rollback" not in name
}
CASES = [
    *(Case("compress_into_cache", name, t.cached) for name, t in _INVARIANT.items()),
    *(Case("compress_attention", name, t.rows) for name, t in _LARGE_EPS.items()),
    *(Case("compress_into_cache", name, t.cached) for name, t in _LARGE_EPS.items()),
    *(Case("compress_attention", name, t.rows) for name, t in (_AS_SERVED | _OURS).items()),
    *(Case("compress_into_cache", name, t.cached, stock=True) for name, t in _AS_SERVED.items()),
]

"""Cases for the front of DeepSeek-V3.2's indexer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from nsa_plugin.check.arena import POISON, Arena, CheckFailure
from nsa_plugin.check.cases.case import Case
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.indexer import compare_keys, compare_queries
from nsa_plugin.verify.report import Place

POSITIONS, PAGES = 500, 3


def rope_inputs(arena: Arena, tokens: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return positions, some outside the table, and the table."""
    positions = torch.randint(POSITIONS, (tokens,), generator=arena.random, dtype=dtype)
    positions[3::8], positions[4::8] = -1, POSITIONS + 7
    angles = arena.normal(POSITIONS, 32) * 3
    table = torch.cat([angles.cos(), angles.sin()], 1)
    return arena.input("positions", positions), arena.input("cos_sin", table)


def _queries(kernel: Callable, arena: Arena, tokens: int, heads: int, dtype: torch.dtype) -> None:
    values = arena.normal(tokens, heads, 128) * 4 ** arena.normal(tokens, heads, 1)
    values[:1, 0], values[:1, 1] = 0, 1e-7
    queries = arena.input("queries", values.bfloat16())
    gates = arena.input("gates", arena.normal(tokens, heads))
    positions, cos_sin = rope_inputs(arena, tokens, dtype)
    gate_scale = (128 * heads) ** -0.5
    codes, weights = kernel(queries, gates, positions, cos_sin, gate_scale)
    forms = (codes.shape, codes.dtype, weights.shape, weights.dtype)
    if forms != (queries.shape, torch.float8_e4m3fn, gates.shape, torch.float32):
        raise CheckFailure(f"the results have the wrong shapes or types: {forms}")
    recorded = (queries, gates, positions, codes, weights)
    confirm(compare_queries(Place("check", tokens), "index", cos_sin, gate_scale, *recorded))


def _keys(
    kernel: Callable, arena: Arena, slots: Sequence[int], dtype: torch.dtype, eps: float
) -> None:
    values = (arena.normal(len(slots), 128) + 1) * 4 ** arena.normal(len(slots), 1)
    keys = arena.input("keys", values.bfloat16())
    gain, bias = (
        arena.input("gain", 1 + arena.normal(128) / 2),
        arena.input("bias", arena.normal(128)),
    )
    positions, cos_sin = rope_inputs(arena, len(slots), dtype)
    cache = arena.output("cache", PAGES, 8448, dtype=torch.uint8)
    where = arena.input("slots", slots, dtype)
    kernel(keys, gain, bias, eps, positions, cos_sin, cache, where)
    place = Place("check", len(slots))
    confirm(compare_keys(place, "index", (gain, bias, eps), cos_sin, cache, keys, positions, where))
    for page, nth in (divmod(slot, 64) for slot in slots if 0 <= slot < PAGES * 64):
        cache[page, nth * 128 : nth * 128 + 128] = cache[page, 8192 + nth * 4 :][:4] = POISON
    if (cache != POISON).any():
        raise CheckFailure("a slot that no token names was written")


CASES = [
    *(
        Case(
            "index_queries",
            f"{n} tokens of {h} heads",
            partial(_queries, tokens=n, heads=h, dtype=t),
        )
        for n, h, t in ((5, 64, torch.int64), (91, 12, torch.int32), (0, 64, torch.int64))
    ),
    *(
        Case("store_index_keys", name, partial(_keys, slots=slots, dtype=dtype, eps=eps))
        for name, slots, dtype, eps in (
            ("37 tokens", range(3, 188, 5), torch.int64, 1e-6),
            ("a large eps", [64, 63, 191], torch.int32, 0.5),
            ("slots outside the cache", [-1, 192, 2**32 + 5, 7], torch.int64, 1e-6),
            ("no tokens", [], torch.int64, 1e-6),
        )
    ),
]

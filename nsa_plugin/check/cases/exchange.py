"""Cases for the two kernels that lay out the inputs of split and masked attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import attention

HEADS, SLOTS = 3, 40


def _pack(kernel: Callable, arena: Arena, rows: int, ranks: int, rope: int = 64) -> None:
    """Both tensors are strided as a layer leaves them."""
    q_nope = arena.input("q_nope", arena.normal(HEADS, rows, 512).bfloat16()).transpose(0, 1)
    q_rope = arena.input("q_rope", arena.normal(rows, HEADS, 192).bfloat16())[..., 192 - rope :]
    expected = attention.pack_queries(q_nope, q_rope, ranks)
    expect_equal("the queries", kernel(q_nope, q_rope, ranks), expected)


def _read(
    kernel: Callable, arena: Arena, slots: Sequence[int], dtype: torch.dtype, kv: str
) -> None:
    rows, fp8 = arena.normal(SLOTS, 512 if kv == "no RoPE" else 576).bfloat16(), kv == "FP8"
    cache = arena.input("cache", attention.as_fp8_rows(*rows.split(512, 1)) if fp8 else rows)
    where = arena.input("slots", slots, dtype)
    inside = (where >= 0) & (where < SLOTS)
    values = attention.read_kv(cache, where * inside).float().bfloat16()
    expect_equal("the rows", kernel(cache, where), values.where(inside[:, None], 0))


CASES = [
    *(
        Case("pack_queries", f"{rows} rows for {n} ranks", partial(_pack, rows=rows, ranks=n))
        for rows, n in ((19, 2), (16, 8), (1, 4), (0, 2))
    ),
    Case("pack_queries", "no RoPE", partial(_pack, rows=19, ranks=2, rope=0)),
    *(
        Case("read_kv", f"{name}, {kv}", partial(_read, slots=slots, dtype=dtype, kv=kv))
        for kv in ("bf16", "FP8", "no RoPE")
        for name, slots, dtype in (
            ("13 tokens", range(39, 0, -3), torch.int32),
            ("slots outside the cache", [-1, SLOTS, 2**32 + 5, 7], torch.int64),
            ("no tokens", [], torch.int32),
        )
    ),
]

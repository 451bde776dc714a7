"""Cases for the two kernels that stand before and after FlashMLA in deterministic inference."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import attention


def _cut(
    kernel: Callable, arena: Arena, rows: int, heads: int, columns: int, least_rows: int = 0
) -> None:
    """The queries are strided as a layer leaves them. Selections have gaps, and end early."""
    q_nope = arena.input("q_nope", arena.normal(heads, rows, 512).bfloat16()).transpose(0, 1)
    q_rope = arena.input("q_rope", arena.normal(rows, heads, 192).bfloat16())[..., 128:]
    slots = arena.permutation(rows * (columns + 8)).view(rows, columns + 8)
    slots[slots % 5 == 0] = -1
    slots[1:, columns // 3 : columns] = -1
    inputs = (q_nope, q_rope, arena.input("slots", slots)[:, :columns], least_rows)
    results = zip(kernel(*inputs), attention.cut_rows(*inputs), strict=True)
    for name, (actual, expected) in zip(("queries", "slots", "lengths"), results, strict=True):
        expect_equal(name, actual, expected)


def _merge(kernel: Callable, arena: Arena, rows: int, base: float, offset: float = 0) -> None:
    """Rows 1 and 2 have an empty part, and row 3 only such. The parts have more rows and heads."""
    values, log_sums = arena.normal(20, 8, 512).bfloat16(), arena.normal(20, 8) * 2 + offset
    log_sums[2], log_sums[5], log_sums[6:8] = torch.inf, -torch.inf, torch.inf
    values[log_sums.isinf()] = torch.nan
    inputs = (arena.input("values", values), arena.input("log_sums", log_sums), base)
    out = arena.output("out", rows, 6, 512, dtype=torch.bfloat16)
    kernel(*inputs, out)
    expect_close("out", out, attention.merge_parts(*inputs, out.double()), 3e-3)


CASES = [
    Case("cut_rows", "3 rows of 64 heads", partial(_cut, rows=3, heads=64, columns=2048)),
    Case(
        "cut_rows",
        "a row filled up to 3",
        partial(_cut, rows=1, heads=30, columns=1100, least_rows=3),
    ),
    Case("cut_rows", "no rows", partial(_cut, rows=0, heads=64, columns=64)),
    Case("merge_parts", "base 2", partial(_merge, rows=4, base=2)),
    Case("merge_parts", "large sums", partial(_merge, rows=4, base=math.e, offset=300)),
    Case("merge_parts", "no rows", partial(_merge, rows=0, base=2)),
]

"""Cases for exact top-k."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import select as reference

Shape = Callable[[torch.Tensor], torch.Tensor]
"""Turns normal values into scores."""


def _crowded(normal: torch.Tensor) -> torch.Tensor:
    """Distinct scores in [1, 1.245)."""
    return 1 + normal.argsort(1).float() * (0.245 / normal.shape[1])


@dataclass(frozen=True)
class Rows:
    lengths: Sequence[int]
    k: int = 2048
    shape: Shape = torch.clone
    starts: Sequence[int] | None = None
    form: Literal["positions", "slots", "slots of named rows", "offsets"] = "positions"
    page_size: int = 64
    usual_length: int | None = None
    copies: int = 1
    """Many rows get another launch plan. The interpreter has one plan, and runs one copy."""

    def _translation(self, arena: Arena, rows: int, width: int) -> dict:
        if self.form == "offsets":
            offsets = torch.arange(rows, dtype=torch.int32) * 1000 - 3
            offsets[-1] = 2**31 - 50
            return {"offsets": arena.input("offsets", offsets)}
        if self.form == "positions":
            return {}
        pages = width // self.page_size - 1  # so the last positions have no page
        table = arena.permutation(rows * (pages + 3)).view(rows, -1)
        table[:, 1], table[:, 2] = -1, 2**31 - 1
        named = {
            "page_table": arena.input("page_table", table)[:, :pages],
            "page_size": self.page_size,
        }
        if self.form == "slots of named rows":
            named["table_rows"] = arena.input("table_rows", rows - torch.arange(rows).int() * 2)
        return named

    def select(self, kernel: Callable, arena: Arena) -> None:
        copies = self.copies if arena.device.type == "cuda" else 1
        lengths = torch.tensor(self.lengths, dtype=torch.int32).repeat(copies)
        starts = torch.tensor(self.starts or [0] * len(self.lengths)).int().repeat(copies)
        width = max([0, *(starts + lengths)[lengths < 2**30].tolist()]) + 5
        scores, column = self.shape(arena.normal(len(lengths), width + 3)), torch.arange(width + 3)
        first = starts.clamp(min=0)[:, None].long()
        scores[(column < first) | (column >= (first + lengths[:, None]).clamp(max=width))] = (
            torch.inf
        )
        inputs = (arena.input("scores", scores)[:, :width], arena.input("lengths", lengths), self.k)
        named = self._translation(arena, len(lengths), width)
        if self.starts:
            named["starts"] = arena.input("starts", starts)
        expected = reference.select_topk(*inputs, **named)
        expect_equal(
            "the result", kernel(*inputs, **named, usual_length=self.usual_length), expected
        )
        if width < 10_000:
            out = arena.output_rows("out", len(lengths), self.k, spare=3, dtype=torch.int32)
            kernel(*inputs, **named, out=out)
            expect_equal("out", out, expected)


ROWS = {
    "every kind of length": Rows([-1, 0, 1, 2048, 2049, 100_000, 2**31 - 1]),
    "crowded scores": Rows([4096, 16_385, 262_144], shape=_crowded),
    "a million scores": Rows([2**20]),
    "equal scores": Rows([2049, 9000, 70_000], shape=torch.ones_like),
    "zero and minus zero": Rows([5000], shape=lambda normal: normal * 0),
    "a few distinct scores": Rows([3000, 40_000], shape=torch.round),
    "NaN, infinity and scores": Rows(
        [2100, 2500, 3000, 9000],
        shape=lambda x: x.where(x < 0.9, torch.nan).where(x.abs() > 0.2, x.sign() * torch.inf),
    ),
    "nothing but NaN": Rows([2500, 20_000], shape=lambda normal: normal * torch.nan),
    "scores below fp16's range": Rows([9000], shape=lambda normal: -7e4 - 1e5 * normal.abs()),
    "subnormal scores": Rows([5000], shape=lambda normal: normal * 1e-41),
    "windows that start anywhere": Rows([300, 40, 900, 70], 64, starts=[1, 301, -4, 777]),
    "slots": Rows([100, 3000, 2048], form="slots"),
    "slots of named rows": Rows([90, 500, 400, 300], 128, form="slots of named rows", page_size=7),
    "offsets": Rows([30, 500, 400], 100, starts=[0, 30, 530], form="offsets"),
    "k of 1": Rows([1, 700], 1),
    "k of 8,192": Rows([8192, 8193, 30_000], 8192),
    "many short rows": Rows([5, 700, 9000], 512, torch.round, usual_length=4096, copies=50),
    "many long rows": Rows([5, 17_000, 40_000], usual_length=40_000, copies=50),
    "no rows": Rows([]),
}
CASES = [Case("select_topk", name, rows.select) for name, rows in ROWS.items()]

"""Cases for the softmaxes. Errors are relative: 1e-5 is more than a wide row's mean probability."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, CheckFailure, expect_equal, expect_within
from nsa_plugin.check.cases.case import Case

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-8 + 1e-5, torch.float16: 2**-11 + 1e-5}
SLACK = 2.5
"""For others' kernels: torch's sums a row in one run, and rounds a half-precision log twice."""
WIDE = 65_536
"""Past this width, the slack grows with the row. A CPU sums one run for each lane of its vectors,
so at 262,144 a right float32 softmax is off by up to 3e-5 with eight lanes, and 9e-5 with four."""


def expect_softmax(name: str, actual: torch.Tensor, logits: torch.Tensor, slack: float = 1) -> None:
    """Compare with float64. `name` is "softmax" or "log_softmax"."""
    if actual.dtype != logits.dtype:
        raise CheckFailure(f"{name} is {actual.dtype}, expected {logits.dtype}")
    expected = getattr(torch, name)(logits.double(), -1)
    limits = torch.finfo(logits.dtype)
    # Below these, a probability underflows, and a log-probability is lost in its sum's rounding.
    least = limits.tiny * (limits.eps if logits.dtype == torch.float16 else 1)
    floor = least * (logits > -torch.inf) if name == "softmax" else 5e-7
    expect_within(
        name, actual, expected, slack * (TOLERANCE[logits.dtype] * expected.abs() + floor)
    )


@dataclass(frozen=True)
class Logits:
    width: int
    rows: int = 2
    dtype: torch.dtype = torch.float32
    padding: int = 0
    offset: float = 0
    spread: float = 3
    masked: int = 0
    """Leading entries of -inf. With any, every third entry is -inf too."""
    inplace: bool = False
    empty_row: bool = False

    def run(self, op: str, kernel: Callable, arena: Arena) -> None:
        noise = arena.normal(self.rows, self.width + self.padding)
        values = (noise * self.spread + self.offset).to(self.dtype)
        values[:, self.width :] = torch.nan
        if self.masked:
            values[:, : self.masked] = values[:, : self.width : 3] = -torch.inf
        if self.empty_row:
            values[0, : self.width] = -torch.inf
        original = values.to(arena.device)
        if self.inplace:
            padded = arena.output("x", *values.shape, dtype=self.dtype).copy_(values)
            returned = kernel(padded[:, : self.width], inplace=True)
            expect_equal("the result", returned, padded[:, : self.width])
            expect_equal("the padding", padded[:, self.width :], original[:, self.width :])
            results = padded[:, : self.width]
        else:
            results = kernel(arena.input("x", values)[:, : self.width])
        named = {op: results}
        if op == "softmax_and_logsoftmax":
            named = dict(zip(("softmax", "log_softmax"), results, strict=True))
        slack = SLACK * max(1, self.width / WIDE)
        for name, result in named.items():
            if not self.inplace and not result.is_contiguous():
                raise CheckFailure(f"{name} is not contiguous")
            expect_softmax(name, result, original[:, : self.width], slack)


_LOGITS = {
    **{f"width {width}": Logits(width) for width in (1, 127, 16_383, 16_384, 16_385)},
    **{f"width {width}": Logits(width, rows=1) for width in (129_280, 262_144)},
    "a padded stride": Logits(5000, rows=3, padding=7),
    "logits near 1,000": Logits(9000, offset=1000),
    "logits near -1,000": Logits(9000, offset=-1000),
    "probabilities down to the least float32": Logits(3000, spread=20),
    "log-probabilities down to -1e37": Logits(3000, spread=2e36),
    "-inf masks": Logits(20_000, masked=9000),
    "bfloat16": Logits(9000, dtype=torch.bfloat16),
    "float16": Logits(9000, dtype=torch.float16),
    "a row of -inf": Logits(3000, empty_row=True),
    "no rows": Logits(100, rows=0),
    "in place": Logits(9000, rows=3, padding=5, inplace=True),
}
CASES = [
    Case(op, name, partial(logits.run, op))
    for op in ("softmax", "log_softmax", "softmax_and_logsoftmax")
    for name, logits in _LOGITS.items()
    if not (logits.inplace and op == "softmax_and_logsoftmax")
]

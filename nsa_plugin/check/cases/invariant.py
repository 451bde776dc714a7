"""Cases for deterministic inference's products and norm.

Each compares a batch with the reference. Some of its rows must then give the same bits alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.kernels.invariant.fp4_portable import Routes
from nsa_plugin.reference import invariant as reference

_ERRORS = {torch.bfloat16: 2**-8, torch.float32: 1e-5}
_TF32_ERROR = 2**-7
_FP8_ERROR = 2**-7
"""The tensor cores sum FP8 products with fewer bits than float32 has."""


def _smaller_batches(rows: int) -> Iterator[slice]:
    """The last rows, in counts that take other tiles."""
    return (slice(rows - count, rows) for count in (1, 20, 100) if count < rows)


@dataclass(frozen=True)
class Product:
    rows: int
    columns: int
    depth: int
    matrices: int = 1
    dtype: torch.dtype = torch.bfloat16
    """That of the result."""
    input_dtype: torch.dtype = torch.bfloat16
    is_linear: bool = True
    """Whether a column's weights are neighbours, as in a linear layer."""
    matrices_on_gpu: int = 0
    """A GPU needs more work than the interpreter before it takes the large tiles."""

    def __call__(self, kernel: Callable, arena: Arena) -> None:
        """The matrices are interleaved, as heads are."""
        matrices = (arena.device.type == "cuda" and self.matrices_on_gpu) or self.matrices
        x = arena.input(
            "x", arena.normal(self.rows, matrices, self.depth + 16).to(self.input_dtype)
        )
        x = x.transpose(0, 1)[..., : self.depth]
        weights = arena.normal(matrices, self.depth, self.columns).to(self.input_dtype)
        weights = arena.input("weights", weights.mT if self.is_linear else weights)
        weights = weights.mT if self.is_linear else weights

        def run(rows: slice) -> torch.Tensor:
            shape = (rows.stop - rows.start, matrices, self.columns)
            out = arena.output_rows("out", *shape, spare=16, dtype=self.dtype)
            return kernel(x[:, rows], weights, out.transpose(0, 1))

        whole = run(slice(0, self.rows))
        error = _TF32_ERROR if self.input_dtype == torch.float32 else _ERRORS[self.dtype]
        expect_close("out", whole, reference.matmul(x, weights), error)
        for rows in _smaller_batches(self.rows):
            expect_equal("out in a smaller batch", run(rows), whole[:, rows])


@dataclass(frozen=True)
class Fp8Product:
    rows: int
    columns: int
    depth: int
    block: int

    def __call__(self, kernel: Callable, arena: Arena) -> None:
        steps, fp8 = cdiv(self.depth, self.block), torch.float8_e4m3fn
        x = arena.input("x", (arena.normal(self.rows, self.depth) * 20).to(fp8))
        x_scales = arena.input("x_scales", arena.normal(self.rows, steps).exp())
        weights = arena.input("weights", (arena.normal(self.columns, self.depth) * 20).to(fp8))
        scales = arena.input("scales", arena.normal(cdiv(self.columns, self.block), steps).exp())
        fixed = (weights, scales, self.block)
        whole = kernel(x, x_scales, *fixed)
        expect_close("out", whole, reference.fp8_matmul(x, x_scales, *fixed), _FP8_ERROR)
        for rows in _smaller_batches(self.rows):
            alone = kernel(x[rows], x_scales[rows], *fixed)
            expect_equal("out in a smaller batch", alone, whole[rows])


def sorted_routes(choices: torch.Tensor, block: int) -> Routes:
    """Sort routes by expert as SGLang does. A further block lies past the length."""
    flat, order, experts = choices.flatten().cpu(), [], []
    for expert in flat.unique().tolist():
        own = (flat == expert).nonzero()[:, 0].tolist()
        order += own + [len(flat)] * (-len(own) % block)
        experts += [expert] * cdiv(len(own), block)
    ints = partial(torch.tensor, dtype=torch.int32, device=choices.device)
    return Routes(ints(order + [0] * block), ints([*experts, 0]), ints([len(order)]), block)


@dataclass(frozen=True)
class Experts:
    rows: int
    columns: int
    depth: int
    block: int
    routes_per_row: int = 2
    has_gains: bool = False

    def __call__(self, kernel: Callable, arena: Arena) -> None:
        """There are three experts, and some routes go to another rank."""
        shape, random = (3, self.columns, self.depth), arena.random
        codes = torch.randint(16, shape, generator=random, dtype=torch.uint8)
        exponents = torch.randint(118, 131, (*shape[:2], self.depth // 32), generator=random).byte()
        words, scales = reference.in_marlins_layout(codes, exponents)
        weights = (arena.input("words", words), arena.input("scales", scales))
        x = arena.input("x", arena.normal(self.rows, self.depth).bfloat16())
        choices = torch.randint(-1, 3, (self.rows, self.routes_per_row), generator=random)
        choices[-1:, 0] = 2
        gains = arena.input("gains", arena.normal(*choices.shape))

        def run(rows: slice, block: int) -> torch.Tensor:
            out = arena.output("out", choices[rows].numel(), self.columns, dtype=torch.bfloat16)
            routes = sorted_routes(choices[rows].to(arena.device), block)
            own_gains = gains[rows].flatten() if self.has_gains else None
            return kernel(x[rows], *weights, routes, own_gains, out)

        whole = run(slice(0, self.rows), self.block)
        expected = reference.fp4_experts(x.cpu(), codes, exponents, choices).to(arena.device)
        expected *= gains.view(-1, 1) if self.has_gains else 1
        expect_close("out", whole, expected, _ERRORS[torch.bfloat16])
        for rows in _smaller_batches(self.rows):
            alone = run(rows, 8)
            expect_equal("out in a smaller batch", alone, whole[-len(alone) :])


@dataclass(frozen=True)
class Norm:
    rows: int
    width: int
    has_residual: bool

    def __call__(self, kernel: Callable, arena: Arena) -> None:
        """The batch's rows are strided, and those of the smaller batches are not."""
        both = arena.input("x", arena.normal(2, self.rows, self.width + 8).bfloat16())
        x, residual = both[..., : self.width]
        weight = arena.input("weight", arena.normal(self.width).bfloat16())
        added = [residual] if self.has_residual else []
        whole, expected = (
            kernel(x, weight, 0.01, *added),
            reference.rms_norm(x, weight, 0.01, *added),
        )
        for name, actual, right in zip(("the norm", "the sum"), whole, expected, strict=True):
            expect_close(name, actual, right, _ERRORS[torch.bfloat16])
        for rows in _smaller_batches(self.rows):
            alone = kernel(x[rows].clone(), weight, 0.01, *(each[rows].clone() for each in added))
            expect_equal("the norm in a smaller batch", alone[0], whole[0][rows])


_BODIES: dict[str, dict[str, Callable[[Callable, Arena], None]]] = {
    "invariant_matmul": {
        "a router, in parts side by side": Product(21, 72, 2100, dtype=torch.float32),
        "many tiles, with the parts in turn": Product(
            130, 130, 1040, dtype=torch.float32, matrices_on_gpu=40
        ),
        "absorbing, for 3 heads": Product(5, 80, 128, matrices=3, is_linear=False),
        "more than a band of rows": Product(600, 64, 16),
        "float32 inputs": Product(21, 8, 1100, dtype=torch.float32, input_dtype=torch.float32),
        "one column": Product(3, 1, 40, dtype=torch.float32),
        "no rows": Product(0, 64, 64),
    },
    "invariant_fp8_matmul": {
        "blocks of 32, in two parts": Fp8Product(21, 40, 1088, 32),
        "blocks of 128, the last cut short": Fp8Product(3, 136, 320, 128),
        "no rows": Fp8Product(0, 64, 128, 128),
    },
    "invariant_fp4_experts": {
        "blocks of 8 routes": Experts(5, 128, 256, 8),
        "long sums": Experts(1, 64, 1280, 8),
        "blocks of 48, with gains": Experts(70, 256, 64, 48, routes_per_row=1, has_gains=True),
        "blocks of 16, and many stages": Experts(3, 64, 448, 16),
        "no rows": Experts(0, 64, 64, 8),
    },
    "invariant_rms_norm": {
        "with a residual": Norm(3, 7168, has_residual=True),
        "without a residual": Norm(3, 520, has_residual=False),
        "no rows": Norm(0, 64, has_residual=True),
    },
}
CASES = [Case(op, name, body) for op, bodies in _BODIES.items() for name, body in bodies.items()]

"""The experts' product for MXFP4 weights in Marlin's layout, with each sum in one order.

Marlin deals the steps of all sums evenly to the SMs, so where a sum is cut depends on the batch.
Here a thread block runs through whole sums.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_int,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.invariant import fp4_portable
from nsa_plugin.kernels.invariant.fp4_portable import MAX_BLOCK_ROUTES, Routes

TILE = 64
"""Depth and columns are multiples of this."""
_MAX_EXPERT_WEIGHTS = 2**31
_THREADS = 128


class Plan(NamedTuple):
    """A plan changes the time, never the result."""

    rows: int
    tiles: int
    depth: int
    stages: int

    def variant(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}

    def shared_bytes(self) -> int:
        weights = TILE * self.tiles * self.depth
        stage = weights // 2 + weights // 32 + 2 * self.rows * (self.depth + 8)
        return max(self.stages * stage, 2 * self.rows * (TILE * self.tiles + 8)) + 8 * self.rows


_Arguments = arguments.structure(
    x=arguments.POINTER,
    words=arguments.POINTER,
    scales=arguments.POINTER,
    order=arguments.POINTER,
    block_experts=arguments.POINTER,
    length=arguments.POINTER,
    gains=arguments.POINTER,
    out=arguments.POINTER,
    routes=arguments.INT32,
    routes_per_row=arguments.INT32,
    experts=arguments.INT32,
    columns=arguments.INT32,
    depth=arguments.INT32,
)


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    plan = Plan(*(variant[name.upper()] for name in Plan._fields))
    return {"LAUNCH_SHARED_BYTES": plan.shared_bytes()}


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@functools.cache
def load(plan: Plan, device: torch.device) -> cuda.CudaKernel:
    cubin = cuda.compile_for_hopper(SOURCE, **plan.variant())
    return cuda.CudaKernel(cubin, "fp4_experts_kernel", device)


def choose_plan(rows: int, blocks: int, columns: int, depth: int) -> Plan:
    """A few blocks of long sums get narrow tiles, so that every SM has several."""
    narrow_tiles = blocks * columns // TILE
    if rows == 8 and narrow_tiles <= 1600 and depth >= 1024 and depth % 256 == 0:
        return Plan(rows, 1, 256, 4 if narrow_tiles <= 512 else 3)
    tiles = next(tiles for tiles in (4, 2, 1) if columns % (TILE * tiles) == 0)
    if rows == 8 and tiles < 4 and depth % 128 == 0:
        return Plan(rows, tiles, 128, 3)
    return Plan(rows, tiles, 64, 4)


def invariant_fp4_experts(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    routes: Routes,
    gains: torch.Tensor | None,
    out: torch.Tensor,
) -> torch.Tensor:
    """Multiply each route's row of `x` by its expert's weights, and by its gain if there are any.

    x: [rows, depth] bf16. Each row has equally many routes.
    words: [experts, depth / 16, 2 * columns] int32, with e2m1 codes in Marlin's layout.
    scales: [experts, depth / 32, columns] uint8, with exponents biased by 127 in Marlin's layout.
        Scales from 2**-100 to 2**27 are exact. Larger ones count as infinite.
    gains: [routes] float32.
    out: [routes, columns] bf16. It is returned. A route to an absent expert gets zeros, and one
        that `routes` does not list is not written.

    Depth and columns are multiples of 64. No route's bits depend on another route.
    """
    check_tensor("x", x, (None, None), BF16)
    (rows, depth), device = x.shape, x.device
    check_tensor("out", out, (None, None), BF16, device)
    count, columns = out.shape
    if depth % TILE or columns % TILE:
        raise ValueError(f"depth and columns must be multiples of 64, got {depth} and {columns}")
    check_int("depth times columns", depth * columns, 1, _MAX_EXPERT_WEIGHTS)
    if count % rows if rows else count:
        raise ValueError(f"out must have equally many routes for {rows} rows, got {count}")
    check_tensor("words", words, (None, depth // 16, 2 * columns), INT32, device)
    check_tensor("scales", scales, (len(words), depth // 32, columns), (torch.uint8,), device)
    for name, tensor in (("x", x), ("words", words), ("scales", scales), ("out", out)):
        check_aligned(name, tensor, 16)
    _check_routes(routes, device)
    if gains is not None:
        check_tensor("gains", gains, (count,), (torch.float32,), device)
    claim_output("out", out, x=x, words=words, scales=scales, gains=gains)

    if not (blocks := routes.blocks(count)):
        return out
    if not cuda.is_hopper(device):
        fp4_portable.multiply(x, words, scales, routes, gains, out)
        return out
    plan = choose_plan(routes.block, blocks, columns, depth)
    packed = _Arguments(
        x=x.data_ptr(),
        words=words.data_ptr(),
        scales=scales.data_ptr(),
        order=routes.order.data_ptr(),
        block_experts=routes.block_experts.data_ptr(),
        length=routes.length.data_ptr(),
        gains=None if gains is None else gains.data_ptr(),
        out=out.data_ptr(),
        routes=count,
        routes_per_row=count // rows,
        experts=len(words),
        columns=columns,
        depth=depth,
    )
    grid = (blocks * columns // (TILE * plan.tiles), 1, 1)
    load(plan, device).launch(grid, _THREADS, [packed], shared_bytes=plan.shared_bytes())
    return out


def _check_routes(routes: Routes, device: torch.device) -> None:
    if not isinstance(routes, Routes):
        raise ValueError(f"routes must be Routes, got {type(routes).__name__}")
    for name in ("order", "block_experts", "length"):
        check_tensor(f"routes.{name}", getattr(routes, name), (None,), INT32, device)
    check_int("the size of routes.length", len(routes.length), 1)
    check_int("routes.block", routes.block, 8, MAX_BLOCK_ROUTES)
    if routes.block % 8:
        raise ValueError(f"routes.block must be a multiple of 8, got {routes.block}")

"""Matrix products in which only the order of each sum is fixed.

A sum runs through parts of `PART` channels, and the parts are then added in order. The tiles follow
the batch, and so does whether one program takes all parts or each has its own.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import check_tensor, claim_output
from nsa_plugin.kernels.common.launch import (
    INTERPRETED,
    await_previous,
    launch,
    pdl_options,
    programs_per_row,
)
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.invariant.dot import LEAST_COLUMNS, add_product

PART = 1024
DTYPES = (torch.bfloat16, torch.float32)
SCALE_BLOCKS = (32, 64, 128)
MAX_MATRICES = 65535
_FP8 = (torch.float8_e4m3fn,)
_NEIGHBOURS = tl.constexpr(8)
"""So many tiles of rows run together, and share their weights in the L2 cache."""
_SUM_BLOCK = 512


class Tile(NamedTuple):
    """None of these changes a bit of the result."""

    rows: int
    columns: int
    depth: int
    """The bfloat16 channels in a step. Other types take as many bytes, or one block of scales."""
    warps: int
    stages: int
    is_split: bool = False


class _Scales(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor
    block: int


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    x_matrix_stride: int,
    x_row_stride: int,
    weights_matrix_stride: int,
    weights_depth_stride: tl.tensor,
    weights_column_stride: tl.tensor,
    out_matrix_stride: int,
    out_row_stride: int,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    ADDS_PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Unless it `ADDS_PARTS`, a program has one part, and `out` has a matrix for each.

    The weights' strides are not annotated as `int`, which would hide that one of them is 1.
    """
    per_band = _NEIGHBOURS * tl.cdiv(columns, COLUMNS)
    first_tile, in_band = tl.program_id(0) // per_band * _NEIGHBOURS, tl.program_id(0) % per_band
    band = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, _NEIGHBOURS)
    row = (first_tile + in_band % band).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (in_band // band).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = row < rows, column < columns
    matrix, own_part = tl.program_id(2).to(tl.int64), tl.program_id(1)
    x_ptr += matrix * x_matrix_stride + row[:, None] * x_row_stride
    weights_ptr += matrix * weights_matrix_stride + column[:, None] * weights_column_stride
    await_previous(PDL)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for part in range(tl.cdiv(depth, PART) if ADDS_PARTS else 1):
        start = (own_part + part) * PART
        partial = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(start // DEPTH, tl.cdiv(tl.minimum(start + PART, depth), DEPTH)):
            channel = step * DEPTH + tl.arange(0, DEPTH)[None, :]
            has_x, has_weight = has_row[:, None], has_column[:, None]
            if IS_RAGGED:
                has_x, has_weight = has_x & (channel < depth), has_weight & (channel < depth)
            x = tl.load(x_ptr + channel, has_x, 0.0)
            down = channel.to(tl.int64) * weights_depth_stride
            weights = tl.load(weights_ptr + down, has_weight, 0.0)
            if x_scales_ptr is None:
                partial = add_product(partial, weights, x)
            else:
                steps = tl.cdiv(depth, DEPTH)
                x_scales = tl.load(x_scales_ptr + row * steps + step, has_row, 0.0)
                scales = tl.load(
                    weight_scales_ptr + column // DEPTH * steps + step, has_column, 0.0
                )
                unscaled = add_product(tl.zeros_like(partial), weights, x)
                partial = tl.fma(unscaled, scales[:, None] * x_scales[None, :], partial)
        total = total + partial if ADDS_PARTS else partial

    out_ptr += (own_part * tl.num_programs(2) + matrix) * out_matrix_stride
    tl.store(
        out_ptr + row[None, :] * out_row_stride + column[:, None],
        narrow(total, out_ptr.dtype.element_ty),
        has_row[None, :] & has_column[:, None],
    )


@triton.jit(do_not_specialize=["rows"])
def _add_parts_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    columns: int,
    out_matrix_stride: int,
    out_row_stride: int,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    entry, matrix = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    size = rows * columns
    await_previous(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(
            parts_ptr + (part * tl.num_programs(1) + matrix) * size + entry, entry < size
        )
    place = (entry // columns).to(tl.int64) * out_row_stride + entry % columns
    total = narrow(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + matrix * out_matrix_stride + place, total, entry < size)


def choose_tile(out: torch.Tensor, depth: int, is_scaled: bool) -> Tile:
    matrices, rows, columns = out.shape

    def leaves_sms_idle(tile: Tile) -> bool:
        programs = matrices * cdiv(rows, tile.rows) * cdiv(columns, tile.columns)
        return programs_per_row(programs, out.device, most=2, per_sm=1) > 1

    # Short sums get few stages, so that more programs share an SM and hide each other's stores.
    large = (
        Tile(32, 128, 64, 4, 4) if is_scaled else Tile(128, 128, 64, 8, 4 if depth > PART else 3)
    )
    if rows > 64 and columns > LEAST_COLUMNS and not leaves_sms_idle(large):
        return large
    tile_rows = 16 if rows <= 16 else 32 if rows <= 32 else 64
    tile = Tile(tile_rows, LEAST_COLUMNS, 128, 4, min(4, 1 + cdiv(depth, 128)))
    if depth > PART and leaves_sms_idle(tile):
        return tile._replace(stages=8 if is_scaled else 6 if rows <= 32 else 4, is_split=True)
    return tile


def _strides(tensor: torch.Tensor) -> list[int]:
    """An axis of one may have any stride, and each odd one would compile another kernel."""
    return [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]


def _multiply(
    x: torch.Tensor, weights: torch.Tensor, scales: _Scales | None, out: torch.Tensor
) -> None:
    (matrices, rows, depth), columns = x.shape, weights.shape[2]
    if not out.numel():
        return
    tile = choose_tile(out, depth, scales is not None)
    # The tensor cores round after every 16 channels, but the interpreter after every step.
    step = scales.block if scales else 256 if INTERPRETED else tile.depth * 2 // x.itemsize
    parts, pdl = cdiv(depth, PART), pdl_options(x.device)
    target = (
        x.new_empty(parts * matrices, rows, columns, dtype=torch.float32) if tile.is_split else out
    )
    tiles = cdiv(rows, tile.rows) * cdiv(columns, tile.columns)
    launch(
        _product_kernel,
        (tiles, parts if tile.is_split else 1, matrices),
        x.device,
        x,
        weights,
        *(scales[:2] if scales else (None, None)),
        target,
        rows,
        columns,
        depth,
        *_strides(x)[:2],
        *_strides(weights),
        *_strides(target)[:2],
        PART=PART,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=step,
        IS_RAGGED=depth % step != 0,
        ADDS_PARTS=parts > 1 and not tile.is_split,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **pdl,
    )
    if tile.is_split:
        grid, sizes = (
            (cdiv(rows * columns, _SUM_BLOCK), matrices),
            (rows, columns, *_strides(out)[:2]),
        )
        launch(_add_parts_kernel, grid, x.device, target, out, *sizes, parts, _SUM_BLOCK, **pdl)


def invariant_matmul(x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Write `x @ weights` to `out`, with bits that depend on no other row, and return it.

    `x` is [matrices, rows, depth], and `weights` [matrices, depth, columns] with any strides. Both
    are bfloat16, or both float32, which is multiplied as TF32. `out` is [matrices, rows, columns],
    of either type. It and `x` need only a contiguous last axis. Sums are in float32.
    """
    check_tensor("x", x, (None, None, None), DTYPES, strided=True)
    matrices, rows, depth = x.shape
    if matrices > MAX_MATRICES:
        raise ValueError(f"x must have at most {MAX_MATRICES:,} matrices, got {matrices:,}")
    first_column = weights[..., :1] if isinstance(weights, torch.Tensor) else weights
    check_tensor(
        "weights", first_column, (matrices, depth, None), (x.dtype,), x.device, strided=True
    )
    shape = (matrices, rows, weights.shape[2])
    check_tensor("out", out, shape, DTYPES, x.device, strided=True)
    claim_output("out", out, x=x, weights=weights)
    _multiply(x, weights, None, out)
    return out


def invariant_fp8_matmul(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weights: torch.Tensor,
    weight_scales: torch.Tensor,
    block: int,
) -> torch.Tensor:
    """Return `x @ weights.T` in bfloat16, with bits that depend on no other row.

    `x` is FP8 [rows, depth], with a float32 scale for every `block` channels of a row. `weights` is
    FP8 [columns, depth], with one for every square of that size. `block` is 32, 64 or 128.
    """
    if block not in SCALE_BLOCKS:
        raise ValueError(f"block must be one of {SCALE_BLOCKS}, got {block!r}")
    check_tensor("x", x, (None, None), _FP8, strided=True)
    (rows, depth), device, floats = x.shape, x.device, (torch.float32,)
    check_tensor("weights", weights, (None, depth), _FP8, device, strided=True)
    columns, steps = len(weights), cdiv(depth, block)
    check_tensor("x_scales", x_scales, (rows, steps), floats, device)
    check_tensor("weight_scales", weight_scales, (cdiv(columns, block), steps), floats, device)
    out = x.new_empty(rows, columns, dtype=torch.bfloat16)
    _multiply(x[None], weights.T[None], _Scales(x_scales, weight_scales, block), out[None])
    return out

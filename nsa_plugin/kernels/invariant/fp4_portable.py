"""The Triton twin of fp4_experts.cu, for the interpreter and for other GPUs."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.invariant.dot import add_product

MAX_BLOCK_ROUTES = 64


class Routes(NamedTuple):
    """A route is a token's choice of one expert. They are numbered token by token."""

    order: torch.Tensor
    """int32 route numbers, sorted by expert. Larger numbers pad each expert's to whole blocks."""
    block_experts: torch.Tensor
    """Each block's expert, as int32. A negative one is on another rank."""
    length: torch.Tensor
    """Its first int32 says how much of `order` is used."""
    block: int
    """The routes in a block: a multiple of 8, up to 64."""

    def blocks(self, routes: int) -> int:
        """Return the most blocks that can be in use. Each has at least one route."""
        return min(len(self.order) // self.block, len(self.block_experts), routes)


@triton.jit
def _weights(
    words_ptr: tl.tensor, scales_ptr: tl.tensor, columns: int, column: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    """A tile of 16 channels by 64 columns has four strips of columns, in 128 words."""
    tile, strip, is_second, in_eight = column // 64, column // 16 % 4, column // 8 % 2, column % 8
    word = channel // 16 * 2 * columns + 128 * tile + 16 * in_eight + channel % 8 // 2 * 4 + strip
    code = tl.load(words_ptr + word) >> (channel % 2 * 16 + is_second * 8 + channel // 8 % 2 * 4)
    scale = 64 * tile + 8 * in_eight + strip // 2 * 4 + is_second * 2 + strip % 2
    exponent = tl.load(scales_ptr + channel // 32 * columns + scale).to(tl.int32)
    size = tl.where(code & 7 < 2, (code & 1) * 0.5, ((2 + (code & 1)) << (code >> 1 & 3)) * 0.25)
    value = tl.where(code & 8 == 0, size, -size) * (exponent << 23).to(tl.float32, bitcast=True)
    return value.to(tl.bfloat16)


@triton.jit(do_not_specialize=["routes"])
def _portable_fp4_experts_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    length_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    out_ptr: tl.tensor,
    routes: int,
    routes_per_row: int,
    experts: int,
    columns: int,
    depth: int,
    block_routes: int,
    ROWS: tl.constexpr,
) -> None:
    block, place = tl.program_id(0), tl.arange(0, ROWS)
    if block * block_routes >= tl.load(length_ptr):
        return
    route = tl.load(order_ptr + block * block_routes + place, place < block_routes, -1).to(tl.int64)
    is_real = (route >= 0) & (route < routes)
    expert = tl.load(block_experts_ptr + block).to(tl.int64)
    words_ptr += expert * columns * (depth // 8)
    scales_ptr += expert * columns * (depth // 32)
    column = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]

    total = tl.zeros((64, ROWS), tl.float32)
    if (expert >= 0) & (expert < experts):
        for step in range(depth // 64):
            channel = step * 64 + tl.arange(0, 64)[None, :]
            row = (route // routes_per_row)[:, None]
            x = tl.load(x_ptr + row * depth + channel, is_real[:, None], 0.0)
            total = add_product(total, _weights(words_ptr, scales_ptr, columns, column, channel), x)
    if gains_ptr is not None:
        total *= tl.load(gains_ptr + route, is_real, 0.0)[None, :]
    tl.store(
        out_ptr + route[None, :] * columns + column, narrow(total, tl.bfloat16), is_real[None, :]
    )


def multiply(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    routes: Routes,
    gains: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    (rows, depth), (count, columns) = x.shape, out.shape
    launch(
        _portable_fp4_experts_kernel,
        (routes.blocks(count), columns // 64),
        x.device,
        *(x, words, scales, *routes[:3], gains, out),
        *(count, count // rows, len(words), columns, depth, routes.block),
        ROWS=MAX_BLOCK_ROUTES,
    )

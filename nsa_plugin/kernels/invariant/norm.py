"""RMSNorm, with or without adding the residual, in one pass over each row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.checks import BF16, FLOAT, check_aligned, check_tensor
from nsa_plugin.kernels.common.launch import await_previous, launch, pdl_options
from nsa_plugin.kernels.common.rounding import narrow

MAX_WIDTH = 32768
VECTOR = 8
"""Rows start at multiples of so many values. The compiler shares a row among threads by what it
knows of its alignment, so that must be the same for every batch."""
_VECTOR = tl.constexpr(VECTOR)


@triton.jit(do_not_specialize=["x_stride", "residual_stride"])
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    x_stride: int,
    residual_stride: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The strides count vectors."""
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = channel < WIDTH
    await_previous(PDL)
    x = tl.load(x_ptr + row * x_stride * _VECTOR + channel, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + channel, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        residual_ptr += row * residual_stride * _VECTOR
        x += tl.load(residual_ptr + channel, inside, 0.0).to(tl.float32)
        tl.store(sum_ptr + row * WIDTH + channel, narrow(x, tl.bfloat16), inside)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out_ptr + row * WIDTH + channel, narrow(x * scale * weight, tl.bfloat16), inside)


def invariant_rms_norm(
    x: torch.Tensor, weight: torch.Tensor, epsilon: float, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm of `x + residual`, and that sum, with bits that depend on no other row.

    `x` and `residual` are bfloat16 [rows, width], with rows aligned to 16 bytes. The width is a
    multiple of 8, up to 32,768. The norm is that of the sum before it is rounded.
    """
    check_tensor("x", x, (None, None), BF16, strided=True)
    rows, width = x.shape
    if width % VECTOR or not 0 < width <= MAX_WIDTH:
        raise ValueError(f"x's width must be a multiple of 8, up to {MAX_WIDTH:,}, got {width}")
    check_tensor("weight", weight, (width,), FLOAT, x.device)
    if not isinstance(epsilon, int | float) or not 0 <= epsilon <= 1:
        raise ValueError(f"epsilon must be a number from 0 to 1, got {epsilon!r}")
    check_aligned("x", x, VECTOR * x.itemsize)
    out, total = x.new_empty(rows, width), x
    if residual is not None:
        check_tensor("residual", residual, x.shape, BF16, x.device, strided=True)
        check_aligned("residual", residual, VECTOR * x.itemsize)
        total = torch.empty_like(out)
    if rows:
        block = triton.next_power_of_2(width)
        launch(
            _rms_norm_kernel,
            (rows,),
            x.device,
            x,
            residual,
            weight,
            out,
            None if residual is None else total,
            x.stride(0) // VECTOR,
            0 if residual is None else residual.stride(0) // VECTOR,
            float(epsilon),
            WIDTH=width,
            BLOCK=block,
            num_warps=max(1, min(16, block // 512)),
            **pdl_options(x.device),
        )
    return out, total

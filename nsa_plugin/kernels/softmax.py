"""Softmax for vocabulary-wide rows, each split over many programs so that one row fills the GPU.

The first launch reduces each chunk to its maximum and its sum; the second combines those and
writes. Chunks have one size, and are summed in one order, so a row's bits depend neither on its
batch nor on how it lies in memory.
"""

from __future__ import annotations

from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import FLOAT, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import (
    PreparedLaunch,
    address,
    await_previous,
    on_device,
    pdl_options,
)
from nsa_plugin.kernels.common.operators import is_traced, operator
from nsa_plugin.kernels.common.rounding import narrow

CHUNK = 2048
MAX_WIDTH = 2**23
_PREPARED: dict[tuple, tuple[PreparedLaunch, PreparedLaunch]] = {}


@triton.jit
def _locate(program: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    chunks = tl.cdiv(width, CHUNK)
    column = program % chunks * CHUNK + tl.arange(0, CHUNK)
    return (program // chunks).to(tl.int64), column, chunks


@triton.jit
def _ordered_sum(terms: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Add 2,048 terms in pairs. `tl.sum` would choose its order by the rows' alignment.

    For aligned rows of BITS-bit logits, the first pairs are those that one thread holds.
    """
    for _far in tl.static_range(BITS // 16):
        terms = tl.sum(tl.reshape(terms, (2, terms.shape[0] // 2)), 0)
    for _near in tl.static_range(10 - BITS // 16):
        terms = tl.sum(tl.reshape(terms, (terms.shape[0] // 2, 2)), 1)
    return tl.sum(terms, 0)


@triton.jit
def _reduce_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    row, column, _ = _locate(tl.program_id(0), width, CHUNK)
    logits = tl.load(x + row * stride + column, column < width, other=float("-inf")).to(tl.float32)
    peak = tl.max(logits, 0)
    terms = tl.exp(logits - tl.where(peak == float("-inf"), 0, peak))
    total = _ordered_sum(terms, x.dtype.element_ty.primitive_bitwidth)
    tl.store(partials + 2 * tl.program_id(0).to(tl.int64), peak)
    tl.store(partials + 2 * tl.program_id(0).to(tl.int64) + 1, total)


@triton.jit
def _write_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    probs: tl.tensor,
    logprobs: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    # Backwards: what the first launch read last is still in the L2 cache.
    row, column, chunks = _locate(tl.num_programs(0) - 1 - tl.program_id(0), width, CHUNK)
    logits = tl.load(x + row * stride + column, column < width).to(tl.float32)
    chunk = tl.arange(0, CHUNKS)
    pair = partials + 2 * (row * chunks + chunk)
    peaks = tl.load(pair, chunk < chunks, other=float("-inf"))
    totals = tl.load(pair + 1, chunk < chunks, other=0)
    peak = tl.max(peaks, 0)
    # A plain product would fuse into the sum's first addition, which each lane rounds its own way.
    total = tl.sum(tl.fma(totals, tl.exp(peaks - peak), 0.0), 0)
    shifted = logits - peak
    if probs is not None:
        result = narrow(tl.exp(shifted) * (1 / total), probs.dtype.element_ty)
        tl.store(probs + row * out_stride + column, result, column < width)
    if logprobs is not None:
        result = narrow(shifted - tl.log(total), logprobs.dtype.element_ty)
        tl.store(logprobs + row * out_stride + column, result, column < width)


def _output(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    check_tensor("x", x, [None, None], FLOAT, strided=True)
    if inplace:
        claim_output("x", x)
    return x if inplace else torch.empty_like(x, memory_format=torch.contiguous_format)


def _is_in_place(inplace: object) -> bool:
    if inplace is not None and not isinstance(inplace, bool | numpy.bool_):
        raise ValueError(
            f"inplace must be True or False, got {inplace!r}. Unlike torch's, this softmax takes "
            "no dim: it is over the last axis"
        )
    return bool(inplace)


def _run(x: torch.Tensor, probs: Any, logprobs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Fill and return the two outputs, of which one may be None.

    Samplers call this outside graphs, where Triton's dispatch would cost more than the work.
    """
    rows, width = x.shape
    if not rows * width:
        return probs, logprobs
    chunks, stride, inplace = cdiv(width, CHUNK), x.stride(0), probs is x or logprobs is x
    partials = x.new_empty(rows * chunks * 2, dtype=torch.float32)
    tensors = (x, partials, probs, logprobs)
    key = (
        x.device,
        x.dtype,
        x.data_ptr() % 16,
        width,
        stride,
        inplace,
        probs is None,
        logprobs is None,
    )
    if launches := _PREPARED.get(key):
        reduce, write = launches
        addresses = [None if tensor is None else address(tensor) for tensor in tensors]
        with on_device(x.device):
            reduce.run(rows * chunks, *addresses[:2])
            write.run(rows * chunks, *addresses)
        return probs, logprobs
    check_int("x's width", width, 0, MAX_WIDTH)
    if len(_PREPARED) >= 256:
        _PREPARED.clear()
    options = dict(pdl_options(x.device))
    grid, uses_pdl = (rows * chunks, 1), options.pop("PDL")
    first = (stride, width, CHUNK, uses_pdl)
    out_stride = stride if inplace else width
    second = (stride, out_stride, width, triton.next_power_of_2(chunks), CHUNK, uses_pdl)
    _PREPARED[key] = (
        PreparedLaunch(_reduce_kernel, grid, x.device, tensors[:2], first, **options),
        PreparedLaunch(_write_kernel, grid, x.device, tensors, second, **options),
    )
    return probs, logprobs


def _probs_gradient(probs: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return torch._softmax_backward_data(gradient, probs, 1, probs.dtype)


def _logprobs_gradient(logprobs: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return torch._log_softmax_backward_data(gradient, logprobs, 1, logprobs.dtype)


def _joint_gradient(*results_and_gradients: torch.Tensor) -> torch.Tensor:
    probs, logprobs, of_probs, of_logprobs = results_and_gradients
    return _probs_gradient(probs, of_probs) + _logprobs_gradient(logprobs, of_logprobs)


@operator(_output, backward=_probs_gradient)
def _softmax(x: torch.Tensor) -> torch.Tensor:
    return _run(x, _output(x), None)[0]


@operator(_output, backward=_logprobs_gradient)
def _log_softmax(x: torch.Tensor) -> torch.Tensor:
    return _run(x, None, _output(x))[1]


def softmax(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the softmax of each row of 2-D float32, bfloat16 or float16 `x`, in its dtype.

    Rows may have any stride. -inf gives 0; a row that is all -inf gives NaN, as in torch. With
    `inplace`, the result is written to `x`, which is returned.
    """
    if not _is_in_place(inplace):
        return _softmax(x)
    if is_traced((x,)):
        return x.copy_(_softmax(x))
    return _run(x, _output(x, inplace=True), None)[0]


def log_softmax(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the logarithm of `softmax(x)`."""
    if not _is_in_place(inplace):
        return _log_softmax(x)
    if is_traced((x,)):
        return x.copy_(_log_softmax(x))
    return _run(x, None, _output(x, inplace=True))[1]


@operator(lambda x: (_output(x), _output(x)), results=2, backward=_joint_gradient)
def softmax_and_logsoftmax(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `softmax(x)` and `log_softmax(x)`, bit for bit, for the reads of one."""
    return _run(x, _output(x), _output(x))

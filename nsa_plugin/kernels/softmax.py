"""Softmax for vocabulary-wide rows, each split over many programs so that one row fills the GPU.

The first launch reduces each chunk to its maximum and its sum; the second combines those and
writes. Chunks have one size, so a row's result does not depend on the batch that it is in.
"""

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.checks import FLOAT, check_int, check_tensor, check_writable
from nsa_plugin.kernels.common.launch import PreparedLaunch, address, await_previous, chained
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
def _reduce_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    row, column, _ = _locate(tl.program_id(0), width, CHUNK)
    logits = tl.load(x + row * stride + column, column < width, other=float("-inf")).to(tl.float32)
    peak = tl.max(logits, 0)
    total = tl.sum(tl.exp(logits - tl.where(peak == float("-inf"), 0, peak)), 0)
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
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    # Backwards: what the first launch read last is still in the L2 cache.
    row, column, chunks = _locate(tl.num_programs(0) - 1 - tl.program_id(0), width, CHUNK)
    logits = tl.load(x + row * stride + column, column < width).to(tl.float32)
    chunk = tl.arange(0, CHUNKS)
    pair = partials + 2 * (row * chunks + chunk)
    peaks = tl.load(pair, chunk < chunks, other=float("-inf"))
    totals = tl.load(pair + 1, chunk < chunks, other=0)
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp(peaks - peak), 0)
    shifted = logits - peak
    if probs is not None:
        result = narrow(tl.exp(shifted) * (1 / total), probs.dtype.element_ty)
        tl.store(probs + row * out_stride + column, result, column < width)
    if logprobs is not None:
        result = narrow(shifted - tl.log(total), logprobs.dtype.element_ty)
        tl.store(logprobs + row * out_stride + column, result, column < width)


def _output(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    check_tensor("x", x, [None, None], FLOAT, strided=True)
    check_int("x's width", x.shape[1], 0, MAX_WIDTH)
    if inplace:
        check_writable("x", x)
    return x if inplace else x.new_empty(x.shape)


def _run(x: torch.Tensor, probs: torch.Tensor | None, logprobs: torch.Tensor | None) -> None:
    """Samplers call this outside graphs, where Triton's dispatch would cost more than the work."""
    rows, width = x.shape
    if not rows * width:
        return
    chunks, stride = -(-width // CHUNK), x.stride(0)
    out_stride = stride if probs is x or logprobs is x else width
    partials = x.new_empty(rows * chunks * 2, dtype=torch.float32)
    tensors = (x, partials, probs, logprobs)
    key = (
        x.device,
        x.dtype,
        x.data_ptr() % 16,
        width,
        stride,
        out_stride,
        probs is None,
        logprobs is None,
    )
    if launches := _PREPARED.get(key):
        reduce, write = launches
        addresses = [None if tensor is None else address(tensor) for tensor in tensors]
        with torch.cuda.device_of(x):
            reduce.run(rows * chunks, *addresses[:2])
            write.run(rows * chunks, *addresses)
        return
    if len(_PREPARED) >= 256:
        _PREPARED.clear()
    options = dict(chained(x.device))
    grid, is_chained = (rows * chunks, 1), options.pop("CHAINED")
    first = (stride, width, CHUNK, is_chained)
    second = (stride, out_stride, width, triton.next_power_of_2(chunks), CHUNK, is_chained)
    _PREPARED[key] = (
        PreparedLaunch(_reduce_kernel, grid, x.device, tensors[:2], first, **options),
        PreparedLaunch(_write_kernel, grid, x.device, tensors, second, **options),
    )


def softmax(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the softmax of each row of 2-D float32, bfloat16 or float16 `x`, in its dtype.

    Rows may have any stride. -inf gives 0; a row that is all -inf gives NaN, as in torch.
    """
    probs = _output(x, inplace)
    _run(x, probs, None)
    return probs


def log_softmax(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the logarithm of `softmax(x)`."""
    logprobs = _output(x, inplace)
    _run(x, None, logprobs)
    return logprobs


def softmax_and_logsoftmax(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `softmax(x)` and `log_softmax(x)`, bit for bit, for the reads of one."""
    probs, logprobs = _output(x), _output(x)
    _run(x, probs, logprobs)
    return probs, logprobs

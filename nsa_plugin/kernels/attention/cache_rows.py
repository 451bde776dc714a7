"""DeepSeek-V4's paged caches as arguments: their checks, and their form in a CUDA kernel."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import torch

from nsa_plugin.kernels.common import arguments
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_int,
    check_scale,
    check_tensor,
    claim_outputs,
)
from nsa_plugin.kernels.layouts import FP8_DTYPES, V4_FP8

MAX_ENTRIES = 2**24


class CacheRows(NamedTuple):
    """One of DeepSeek-V4's caches, and the tokens in it that each query row attends to."""

    cache: torch.Tensor
    """[pages, page bytes] uint8. A page holds `page_size` tokens of 576 bytes, then 8 bytes of
    scales for each, then any padding. A token is 448 e4m3 values and 64 bf16. Its scales are seven
    exponents, one for each 64 values and biased by 127, and a spare byte."""
    page_size: int
    slots: torch.Tensor
    """[rows, k] int32."""
    lengths: torch.Tensor | None = None
    """[rows] int32: how many of a row's entries count. It is clamped to 0..k, and k by default."""


Packed = arguments.structure(
    "CacheRows",
    cache=arguments.POINTER,
    slots=arguments.POINTER,
    lengths=arguments.POINTER,
    page_stride=arguments.INT64,
    slots_row_stride=arguments.INT64,
    page_size=arguments.INT32,
    cache_slots=arguments.INT32,
    width=arguments.INT32,
)


def pack(rows: CacheRows | None) -> ctypes.Structure:
    """Return what cache_rows.cuh reads. An absent cache has no entries."""
    if rows is None:
        return Packed(page_size=1)
    cache, page_size, slots, lengths = rows
    return Packed(
        cache=cache.data_ptr(),
        slots=slots.data_ptr(),
        lengths=None if lengths is None else lengths.data_ptr(),
        page_stride=cache.stride()[0],
        slots_row_stride=slots.stride()[0],
        page_size=page_size,
        cache_slots=cache.shape[0] * page_size,
        width=slots.shape[1],
    )


def entries(window: CacheRows, compressed: CacheRows | None) -> int:
    """Return the width of both tables of slots together."""
    return window.slots.shape[1] + (0 if compressed is None else compressed.slots.shape[1])


def flatten(window: CacheRows, compressed: CacheRows | None) -> tuple:
    """Return the fields of both, since a torch operator takes no tuples."""
    if not isinstance(window, CacheRows):
        raise ValueError(f"window must be a CacheRows, got {type(window).__name__}")
    if compressed is None:
        return (*window, None, None, None, None)
    if not isinstance(compressed, CacheRows):
        raise ValueError(f"compressed must be a CacheRows or None, got {type(compressed).__name__}")
    if compressed.cache is None:
        raise ValueError("compressed.cache must be a tensor, got NoneType")
    return (*window, *compressed)


def optional(cache: torch.Tensor | None, *others: Any) -> CacheRows | None:
    """Undo `flatten` for the compressed cache."""
    return None if cache is None else CacheRows(cache, *others)


def checked_output(
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Check the arguments of attention over both caches, and return `out` or a new tensor."""
    check_tensor("q", q, (None, None, V4_FP8.channels), BF16, strided=True)
    check_aligned("q", q, 16)
    (rows, heads, _), device = q.shape, q.device
    inputs = _checked_tensors("window", window, rows, device)
    if compressed is not None:
        inputs |= _checked_tensors("compressed", compressed, rows, device)
    check_tensor("sinks", sinks, (heads,), (torch.float32,), device)
    check_scale("scale", scale)
    if out is None:
        return q.new_empty(q.shape)
    check_tensor("out", out, q.shape, BF16, device, strided=True)
    check_aligned("out", out, 16)
    claim_outputs({"out": out}, {"q": q, "sinks": sinks, **inputs})
    return out


def _checked_tensors(
    name: str, given: CacheRows, rows: int, device: torch.device
) -> dict[str, torch.Tensor | None]:
    cache, slots, lengths = f"{name}.cache", f"{name}.slots", f"{name}.lengths"
    check_tensor(cache, given.cache, (None, None), FP8_DTYPES, device, strided=True)
    pages, page_bytes = given.cache.shape
    check_int(f"{name}.page_size", given.page_size, 1, page_bytes // V4_FP8.token_bytes)
    check_aligned(cache, given.cache, 16)
    if pages * given.page_size >= 2**31:
        raise ValueError(f"{cache} must have fewer than 2**31 slots, got {pages * given.page_size}")
    check_tensor(slots, given.slots, (rows, None), INT32, device, strided=True)
    check_int(f"the width of {slots}", given.slots.shape[1], 0, MAX_ENTRIES)
    if given.lengths is not None:
        check_tensor(lengths, given.lengths, (rows,), INT32, device)
    return {cache: given.cache, slots: given.slots, lengths: given.lengths}

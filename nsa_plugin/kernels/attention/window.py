"""DeepSeek-V4's attention: each row's window and compressed tokens, under one softmax."""

from __future__ import annotations

import functools
import math
from pathlib import Path

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import cache_rows, gathered, portable
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.kernels.attention.gathered import Plan
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.layouts import V4_FP8

_STAGES = {8: 3, 16: 4}
"""By a block's heads. With 8, a fourth stage would cost an SM its third block."""
_SPLITS = {8: {7: 16, 15: 8, 40: 4, 100: 2}, 16: {7: 16, 15: 8, 40: 4, 66: 2}}
"""The fastest splits for up to so many clusters, by a block's heads. Past these it is 1.

They are an H100's. `python -m benchmarks.tune window` measures them.
"""
_USEFUL_SPLITS = {128: 4, 640: 8}
"""Tables of up to so many entries gain nothing from more splits than these."""
_HALVED_ROWS = 7
"""Up to so many rows, 16 heads are faster as two blocks of 8."""

_Arguments = arguments.structure(
    window=cache_rows.Packed,
    compressed=cache_rows.Packed,
    q=arguments.POINTER,
    sinks=arguments.POINTER,
    out=arguments.POINTER,
    q_row_stride=arguments.INT64,
    q_head_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    out_head_stride=arguments.INT64,
    heads=arguments.INT32,
    splits=arguments.INT32,
    scale_log2=arguments.FLOAT,
)
SOURCE = cuda.Source(
    Path(__file__).with_suffix(".cu"),
    _Arguments,
    lambda variant: gathered.macros(V4_FP8, _STAGES[variant["HEADS"]]),
)


def window_sparse_attention(
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    *,
    splits: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return softmax(scale * q . token) over each row's tokens in both caches, applied to them.

    q: [rows, heads, 512] bf16. Rows and heads may be strided.
    window, compressed: Entries that are negative or past the cache are skipped, and a repeated one
        counts each time. Entries past a row's length may hold anything. A row with none left gives
        zeros, whatever its query holds.
    sinks: [heads] float32. exp(sink) joins the denominator once, unscaled. -inf means no sink.
    splits: as in `sparse_mla_attention`. Given, it makes a row's bits independent of the other
        rows, and of the tables' widths.
    out: [rows, heads, 512] bf16. Rows and heads may be strided.

    Nothing else is allocated, and no token that a row does not select is read for it.
    """
    caches = cache_rows.flatten(window, compressed)
    return _window_sparse_attention(q, sinks, scale, splits, *caches, out=out)


@operator(lambda q, **_: q.new_empty(q.shape))
def _window_sparse_attention(
    q: torch.Tensor,
    sinks: torch.Tensor,
    scale: float,
    splits: int | None,
    window_cache: torch.Tensor,
    window_page_size: int,
    window_slots: torch.Tensor,
    window_lengths: torch.Tensor | None,
    cache: torch.Tensor | None,
    page_size: int | None,
    slots: torch.Tensor | None,
    lengths: torch.Tensor | None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    window = CacheRows(window_cache, window_page_size, window_slots, window_lengths)
    compressed = cache_rows.optional(cache, page_size, slots, lengths)
    gathered.check_splits(splits)
    out = cache_rows.checked_output(q, window, compressed, sinks, scale, out)
    if not out.numel():
        return out
    if cuda.is_hopper(q.device):
        entries = cache_rows.entries(window, compressed)
        plan = choose_plan(q.shape[0], q.shape[1], entries, splits, q.device)
        run_plan(plan, q, window, compressed, sinks, scale, out)
    else:
        portable.window(q, window, compressed, sinks, scale, out)
    return out


@functools.cache
def load(heads: int, device: torch.device) -> cuda.CudaKernel:
    return cuda.CudaKernel(cuda.compile_for_hopper(SOURCE, HEADS=heads), "window_kernel", device)


@functools.lru_cache(maxsize=4096)
def choose_plan(
    rows: int, heads: int, entries: int, splits: int | None, device: torch.device
) -> Plan:
    rows = gathered.as_tuned(rows, device)
    own_heads = 8 if heads <= 8 or rows * cdiv(heads, 16) <= _HALVED_ROWS else 16
    tuned = tuned_splits(rows * cdiv(heads, own_heads), own_heads)
    useful = next((n for most, n in _USEFUL_SPLITS.items() if entries <= most), tuned)
    blocks = [(load(n, device), _shared_bytes(n)) for n in gathered.head_shares(heads)]
    return gathered.fitted(Plan(own_heads, splits or min(tuned, useful)), blocks)


def tuned_splits(clusters: int, own_heads: int) -> int:
    """Look up the splits for a launch in which each cluster has `own_heads` heads of one row."""
    return next((splits for most, splits in _SPLITS[own_heads].items() if clusters <= most), 1)


@functools.cache
def _shared_bytes(own_heads: int) -> int:
    return gathered.shared_bytes(V4_FP8, _STAGES[own_heads])


def run_plan(
    plan: Plan,
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    """Launch the Hopper kernel, on arguments that have been checked."""
    (rows, heads, _), q_strides, out_strides = q.shape, q.stride(), out.stride()
    packed = _Arguments(
        window=cache_rows.pack(window),
        compressed=cache_rows.pack(compressed),
        q=q.data_ptr(),
        sinks=sinks.data_ptr(),
        out=out.data_ptr(),
        q_row_stride=q_strides[0],
        q_head_stride=q_strides[1],
        out_row_stride=out_strides[0],
        out_head_stride=out_strides[1],
        heads=heads,
        splits=plan.splits,
        scale_log2=scale * math.log2(math.e),
    )
    load(plan.heads, q.device).launch(
        plan.grid(rows, heads),
        gathered.THREADS,
        [packed],
        shared_bytes=_shared_bytes(plan.heads),
        cluster=plan.splits,
    )

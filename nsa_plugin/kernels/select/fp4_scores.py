"""The scores of DeepSeek-V4.1's indexer, straight from its paged FP4 keys."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_int,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.layouts import INDEX_FP4
from nsa_plugin.kernels.select import fp4_portable
from nsa_plugin.kernels.select.fp4_portable import BLOCK_KEYS, Scoring

MAX_ROWS, MAX_HEADS, MAX_PAGE_SIZE, MAX_WIDTH = 2**24, 256, 2**16, 2**30
_HEADS = 32
"""A launch takes so many heads. Further launches add those of any others."""
_TILE_KEYS = 64


class Plan(NamedTuple):
    """A plan changes the time, never the result."""

    rows: int
    """At most so many rows of a request share the reading and widening of its keys."""
    warpgroups: int
    blocks_per_sm: int
    stages: int
    """A warpgroup has room for so many tiles of keys."""
    piece_blocks: int
    """A thread block looks up the pages of so many blocks of keys at once."""

    def variant(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}

    def shared_bytes(self) -> int:
        queries = self.rows * _HEADS * (2 * INDEX_FP4.channels + 4)
        keys = self.warpgroups * self.stages * _TILE_KEYS * INDEX_FP4.token_bytes
        listed = 16 * (self.piece_blocks + 8 * self.warpgroups * self.stages)
        sharing_out = 32 * self.warpgroups + 32
        return queries + keys + listed + sharing_out


SINGLE_ROWS = Plan(rows=1, warpgroups=3, blocks_per_sm=2, stages=4, piece_blocks=2304)
"""This is for decode without drafts, and for `blocks`. Widening the keys sets its pace."""
GROUPED_ROWS = Plan(rows=16, warpgroups=4, blocks_per_sm=1, stages=3, piece_blocks=2048)
"""This is for draft rows and prefill. The tensor cores set its pace."""

_Arguments = arguments.structure(
    q=arguments.POINTER,
    weights=arguments.POINTER,
    cache=arguments.POINTER,
    page_table=arguments.POINTER,
    lengths=arguments.POINTER,
    blocks=arguments.POINTER,
    out=arguments.POINTER,
    q_row_stride=arguments.INT64,
    q_head_stride=arguments.INT64,
    weights_row_stride=arguments.INT64,
    page_stride=arguments.INT64,
    table_row_stride=arguments.INT64,
    blocks_row_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    requests=arguments.INT32,
    request_rows=arguments.INT32,
    heads=arguments.INT32,
    cache_pages=arguments.INT32,
    page_size=arguments.INT32,
    table_keys=arguments.INT32,
    row_blocks=arguments.INT32,
    float32_weights=arguments.INT32,
)


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    plan = Plan(*(variant[name.upper()] for name in Plan._fields))
    sizes = {"HEADS": _HEADS, "BLOCK_KEYS": BLOCK_KEYS, "LAUNCH_SHARED_BYTES": plan.shared_bytes()}
    return INDEX_FP4.macros() | sizes


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


def _columns(page_size: int, page_table: torch.Tensor, blocks: torch.Tensor | None) -> int:
    return page_table.shape[1] * page_size if blocks is None else blocks.shape[1] * BLOCK_KEYS


@operator(
    lambda q, page_size, page_table, blocks, **_: q.new_empty(
        q.shape[0], _columns(page_size, page_table, blocks), dtype=torch.float32
    )
)
def fp4_index_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    blocks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each row's score for each key: the weighted sum over heads of max(0, q · k).

    q: [rows, heads, 128] bf16, with rows and heads strided, and aligned to 16 bytes.
    weights: [rows, heads] bf16 or float32, with any row stride.
    cache: [cache pages, page bytes] uint8, with pages aligned to 16 bytes. A page holds 64 bytes
        of e2m1 codes for each key, with the even channel in the low nibble, then 4 bytes of scales
        for each key, then any padding. A scale covers 32 channels, and is an exponent biased by
        127, or 255 for NaN.
    page_size: the keys in a page, a multiple of 8.
    page_table: [requests, pages] int32, with any row stride. Each request has `rows / requests`
        consecutive rows. A key whose page is not in the cache scores -inf.
    lengths: [rows] int32. A row sees so many of its request's first keys, and at most all of the
        table's. Later keys may hold anything, and their scores are unspecified.
    blocks: [rows, n] int32, with any row stride. Only these blocks of 8 keys are then scored, in
        this order. A negative block, or a key that the row does not see, scores -inf.
    out: [rows, pages * page_size] float32, or with `blocks` [rows, 8 * n], with any row stride.

    Keys, products and sums have float32's range. A score's bits depend only on its query, its
    weights and its key.
    """
    check_tensor("q", q, (None, None, INDEX_FP4.channels), BF16, strided=True)
    (rows, heads, _), device = q.shape, q.device
    check_int("the rows of q", rows, 0, MAX_ROWS)
    check_int("the heads of q", heads, 1, MAX_HEADS)
    check_aligned("q", q, 16)
    check_tensor("weights", weights, (rows, heads), (*BF16, torch.float32), device, strided=True)
    _check_cache(cache, page_size, device)
    check_tensor("page_table", page_table, (None, None), INT32, device, strided=True)
    requests, pages = page_table.shape
    if rows and (not requests or rows % requests):
        raise ValueError(f"page_table has {requests} requests, which cannot share {rows} rows")
    check_int("the keys in a row of page_table", pages * page_size, 0, MAX_WIDTH)
    check_tensor("lengths", lengths, (rows,), INT32, device)
    if blocks is not None:
        check_tensor("blocks", blocks, (rows, None), INT32, device, strided=True)
        check_int("the width of blocks", blocks.shape[1], 0, MAX_WIDTH // BLOCK_KEYS)
    inputs = Scoring(q, weights, cache, page_table, lengths, blocks)
    shape = (rows, _columns(page_size, page_table, blocks))
    if out is None:
        out = q.new_empty(shape, dtype=torch.float32)
    else:
        check_tensor("out", out, shape, (torch.float32,), device, strided=True)
        claim_output("out", out, **inputs._asdict())

    if not out.numel():
        return out
    if cuda.is_hopper(device):
        plan = GROUPED_ROWS if blocks is None and rows > requests else SINGLE_ROWS
        run_plan(plan, inputs, page_size, out)
    else:
        fp4_portable.score(inputs, page_size, out)
    return out


def _check_cache(cache: torch.Tensor, page_size: int, device: torch.device) -> None:
    check_int("page_size", page_size, BLOCK_KEYS, MAX_PAGE_SIZE)
    if page_size % BLOCK_KEYS:
        raise ValueError(f"page_size must be a multiple of {BLOCK_KEYS}, got {page_size}")
    check_tensor("cache", cache, (None, None), (torch.uint8,), device, strided=True)
    check_int("the pages of cache", len(cache), 0)
    if cache.shape[1] < (needed := page_size * INDEX_FP4.token_bytes):
        raise ValueError(
            f"cache must have {needed} bytes for a page of {page_size} keys, got {cache.shape[1]}"
        )
    check_aligned("cache", cache, 16)


@functools.cache
def load(plan: Plan, adds: bool, device: torch.device) -> cuda.CudaKernel:
    cubin = cuda.compile_for_hopper(SOURCE, **plan.variant(), ADDS=adds)
    return cuda.CudaKernel(cubin, "fp4_scores_kernel", device)


def run_plan(plan: Plan, inputs: Scoring, page_size: int, out: torch.Tensor) -> None:
    """Launch the Hopper kernel, on arguments that have been checked."""
    q, weights, cache, table, lengths, blocks = inputs
    (rows, heads, _), (requests, pages) = q.shape, table.shape
    tiles = requests * cdiv(rows // requests, plan.rows) * cdiv(out.shape[1], _TILE_KEYS)
    grid = (min(tiles, plan.blocks_per_sm * cuda.sms(out.device)), 1, 1)
    for first in range(0, heads, _HEADS):
        packed = _Arguments(
            q=q.data_ptr() + first * q.stride(1) * q.itemsize,
            weights=weights.data_ptr() + first * weights.itemsize,
            cache=cache.data_ptr(),
            page_table=table.data_ptr(),
            lengths=lengths.data_ptr(),
            blocks=None if blocks is None else blocks.data_ptr(),
            out=out.data_ptr(),
            q_row_stride=q.stride(0),
            q_head_stride=q.stride(1),
            weights_row_stride=weights.stride(0),
            page_stride=cache.stride(0),
            table_row_stride=table.stride(0),
            blocks_row_stride=0 if blocks is None else blocks.stride(0),
            out_row_stride=out.stride(0),
            requests=requests,
            request_rows=rows // requests,
            heads=min(_HEADS, heads - first),
            cache_pages=len(cache),
            page_size=page_size,
            table_keys=pages * page_size,
            row_blocks=0 if blocks is None else blocks.shape[1],
            float32_weights=weights.dtype == torch.float32,
        )
        load(plan, first > 0, out.device).launch(
            grid, 128 * plan.warpgroups, [packed], shared_bytes=plan.shared_bytes()
        )

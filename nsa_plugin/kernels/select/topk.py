"""Exact top-k of index scores, the same on every run, with the translation to slots fused."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import (
    INT32,
    check_int,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.select import portable
from nsa_plugin.kernels.select.portable import Rows

MAX_K, MAX_WIDTH = 8192, 2**30
THREADS = (256, 1024)
BLOCKS = (1, 2, 4, 8)


class Plan(NamedTuple):
    """A plan changes the time, never the result."""

    threads: int
    blocks: int
    """At most so many blocks share a row."""


_Arguments = arguments.structure(
    scores=arguments.POINTER,
    lengths=arguments.POINTER,
    starts=arguments.POINTER,
    offsets=arguments.POINTER,
    page_table=arguments.POINTER,
    table_rows=arguments.POINTER,
    out=arguments.POINTER,
    scores_row_stride=arguments.INT64,
    table_row_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    width=arguments.INT32,
    k=arguments.INT32,
    tables=arguments.INT32,
    pages=arguments.INT32,
    page_size=arguments.INT32,
    blocks=arguments.INT32,
)
SOURCE = cuda.Source(
    Path(__file__).with_suffix(".cu"),
    _Arguments,
    lambda variant: {"MAX_K": MAX_K, "LAUNCH_MAX_BLOCKS": max(BLOCKS)},
)


@operator(lambda lengths, k, **_: lengths.new_empty(lengths.shape[0], k))
def select_topk(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int = 64,
    table_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    usual_length: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the positions of each row's k highest scores, ascending, then -1.

    scores: [rows, width] float32, with any row stride.
    lengths, starts: [rows] int32. A row looks at `lengths` columns from `starts`, or from 0, and at
        nothing else. Both are clamped to the width. Positions count from the start.
    page_table: [rows, pages] int32. Positions then become KV slots, in the same order, or -1 where
        the table has no such page or the slot is not a non-negative int32. With `table_rows`,
        [rows] int32, the table may have any number of rows, and each row names its own.
    offsets: [rows] int32, added to the positions, in place of a page table.
    usual_length: the length to tune for, if the host knows it. It never changes the result.
    out: [rows, k] int32.

    Ties go to the lower position, -0 equals 0, and NaN ranks below -inf. A row of at most k gets
    all its positions.
    """
    check_tensor("scores", scores, (None, None), (torch.float32,), strided=True)
    (count, width), device = scores.shape, scores.device
    check_int("the width of scores", width, 0, MAX_WIDTH)
    check_int("k", k, 0, MAX_K)
    check_int("page_size", page_size, 1)
    check_int("usual_length", usual_length or 0, 0)
    check_tensor("lengths", lengths, (count,), INT32, device)
    for name, tensor in (("starts", starts), ("offsets", offsets), ("table_rows", table_rows)):
        if tensor is not None:
            check_tensor(name, tensor, (count,), INT32, device)
    if page_table is not None:
        shape = (count if table_rows is None else None, None)
        check_tensor("page_table", page_table, shape, INT32, device, strided=True)
        if offsets is not None:
            raise ValueError("offsets and page_table cannot both be given")
    elif table_rows is not None:
        raise ValueError("table_rows needs a page_table")
    rows = Rows(scores, lengths, starts, offsets, page_table, table_rows)
    if out is None:
        out = lengths.new_empty(count, k)
    else:
        check_tensor("out", out, (count, k), INT32, device, strided=True)
        claim_output("out", out, **rows._asdict())

    if not out.numel():
        return out
    if cuda.is_hopper(device):
        run_plan(choose_plan(count, usual_length, device), rows, page_size, out)
    else:
        portable.topk(rows, page_size, out)
    return out


@functools.cache
def load(threads: int, device: torch.device) -> cuda.CudaKernel:
    return cuda.CudaKernel(cuda.compile_for_hopper(SOURCE, THREADS=threads), "topk_kernel", device)


@functools.lru_cache(maxsize=4096)
def choose_plan(rows: int, usual_length: int | None, device: torch.device) -> Plan:
    """Few rows are spread over half the GPU: clusters cannot fill the whole of it."""
    sms = cuda.sms(device)
    if rows <= sms:
        blocks = max((n for n in BLOCKS if 2 * n * rows <= sms), default=1)
    elif (usual_length or 0) <= 24 * 1024:
        return Plan(256, 1)
    else:
        blocks = 1 if (usual_length or 0) <= 64 * 1024 else 2
    return Plan(1024, min(blocks, load(1024, device).widest_cluster(1024)))


def run_plan(plan: Plan, rows: Rows, page_size: int, out: torch.Tensor) -> None:
    """Launch the Hopper kernel, on arguments that have been checked."""
    table = rows.page_table
    if table is not None and not table.numel():  # its address is null, which means "no table"
        out.fill_(-1)
        return
    tables, pages, table_stride = (0, 0, 0) if table is None else (*table.shape, table.stride(0))
    packed = _Arguments(
        scores=rows.scores.data_ptr(),
        lengths=rows.lengths.data_ptr(),
        starts=None if rows.starts is None else rows.starts.data_ptr(),
        offsets=None if rows.offsets is None else rows.offsets.data_ptr(),
        page_table=None if table is None else table.data_ptr(),
        table_rows=None if rows.table_rows is None else rows.table_rows.data_ptr(),
        out=out.data_ptr(),
        scores_row_stride=rows.scores.stride(0),
        table_row_stride=table_stride,
        out_row_stride=out.stride(0),
        width=rows.scores.shape[1],
        k=out.shape[1],
        tables=tables,
        pages=pages,
        page_size=page_size,
        blocks=plan.blocks,
    )
    load(plan.threads, out.device).launch(
        (out.shape[0] * plan.blocks, 1, 1), plan.threads, [packed], cluster=plan.blocks
    )

"""Top-k in plain Triton, for the interpreter and GPUs other than Hopper. It is not tuned."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import INTERPRETED, launch

_BLOCK = 32768 if INTERPRETED else 2048


class Rows(NamedTuple):
    """`select_topk`'s tensors."""

    scores: torch.Tensor
    lengths: torch.Tensor
    starts: torch.Tensor | None
    offsets: torch.Tensor | None
    page_table: torch.Tensor | None
    table_rows: torch.Tensor | None


@triton.jit
def _keys(scores: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Integers that order as the scores do: 0 for NaN, and -1 past the row's end."""
    score = tl.load(scores + position, position < length, 0)
    bits = score.to(tl.int32, bitcast=True).to(tl.int64)
    key = 0x7FFFFFFF + tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return tl.where(position < length, tl.where(score == score, key, 0), -1)


@triton.jit
def _count_from(
    scores: tl.tensor, length: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    count, start = 0, 0
    while start < length:
        count += tl.sum((_keys(scores, start + tl.arange(0, BLOCK), length) >= least).to(tl.int32))
        start += BLOCK
    return count


@triton.jit
def _portable_topk_kernel(
    scores: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    page_table: tl.tensor,
    table_rows: tl.tensor,
    out: tl.tensor,
    scores_stride: tl.tensor,
    table_stride: tl.tensor,
    out_stride: tl.tensor,
    width: int,
    k: int,
    tables: int,
    pages: int,
    page_size: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = 0
    if starts is not None:
        first = tl.minimum(tl.maximum(tl.load(starts + row), 0), width)
    length = tl.minimum(tl.load(lengths + row), width - first)
    scores += row * scores_stride + first

    # The highest threshold that k keys reach, bit by bit.
    threshold, bit = row * 0, tl.where(length > k, row * 0 + 2**31, 0)
    while bit > 0:
        threshold += tl.where(_count_from(scores, length, threshold + bit, BLOCK) >= k, bit, 0)
        bit //= 2
    ties_left = k - _count_from(scores, length, threshold + 1, BLOCK)

    written, start = 0, 0
    while start < length:
        position = start + tl.arange(0, BLOCK)
        key = _keys(scores, position, length)
        tie = (key == threshold).to(tl.int32)
        picked = (key > threshold) | ((key == threshold) & (tl.cumsum(tie, 0) <= ties_left))
        entry = position.to(tl.int64)
        if offsets is not None:
            entry += tl.load(offsets + row)
        if page_table is not None:
            own = row
            if table_rows is not None:
                own = tl.load(table_rows + row).to(tl.int64)
            listed = picked & (position // page_size < pages) & (own >= 0) & (own < tables)
            page = tl.load(page_table + own * table_stride + position // page_size, listed, -1)
            entry = page.to(tl.int64) * page_size + position % page_size
        entry = tl.where((entry >= 0) & (entry <= 0x7FFFFFFF), entry, -1)
        place = written + tl.cumsum(picked.to(tl.int32), 0) - 1
        tl.store(out + row * out_stride + place, entry.to(tl.int32), picked)
        written += tl.sum(picked.to(tl.int32))
        ties_left -= tl.sum(tie)
        start += BLOCK


def topk(rows: Rows, page_size: int, out: torch.Tensor) -> None:
    table = rows.page_table
    launch(
        _portable_topk_kernel,
        (len(out),),
        out.device,
        **rows._asdict(),
        out=out.fill_(-1),
        scores_stride=rows.scores.stride(0),
        table_stride=0 if table is None else table.stride(0),
        out_stride=out.stride(0),
        width=rows.scores.shape[1],
        k=out.shape[1],
        tables=0 if table is None else table.shape[0],
        pages=0 if table is None else table.shape[1],
        page_size=page_size,
        BLOCK=min(_BLOCK, 1 << rows.scores.shape[1].bit_length()) if INTERPRETED else _BLOCK,
    )

"""Cut each row's selection into parts for another attention kernel, and merge its results.

Each part becomes a row of its own. A kernel that gives every row one block then spreads a small
batch over the GPU, and still sums in an order that does not depend on the batch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.checks import BF16, INT32, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.rounding import narrow

PARTS = 2
"""More would hasten a small batch, but each part copies the queries and writes a result."""
FLASHMLA_COLUMNS, FLASHMLA_HEADS = 128, 64
"""FlashMLA takes selections and heads that come in these multiples."""
_HEADS = 4
"""One program takes so many heads."""


class Parts(NamedTuple):
    """Row `PARTS * r + p` of each tensor is part p of row r."""

    queries: torch.Tensor
    """[rows, padded heads, 576] bf16. The added heads are zero."""
    slots: torch.Tensor
    """[rows, padded columns] int32, padded with -1."""
    lengths: torch.Tensor
    """[rows] int32: where the last slot that is not negative ends, and at least 1."""


@triton.jit(do_not_specialize=["rows"])
def _cut_kernel(
    q_nope: tl.tensor,
    q_rope: tl.tensor,
    slots: tl.tensor,
    out_queries: tl.tensor,
    out_slots: tl.tensor,
    out_lengths: tl.tensor,
    nope_row_stride: int,
    nope_head_stride: int,
    rope_row_stride: int,
    rope_head_stride: int,
    slots_row_stride: int,
    rows: int,
    heads: int,
    columns: int,
    PARTS: tl.constexpr,
    PART_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    row, padded_heads = tl.program_id(0).to(tl.int64), tl.num_programs(1) * HEADS
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    latent, rotary = tl.arange(0, LATENT)[None, :], tl.arange(0, ROPE)[None, :]
    exists = (row < rows) & (head < heads)
    nope = tl.load(q_nope + row * nope_row_stride + head * nope_head_stride + latent, exists, 0)
    rope = tl.load(q_rope + row * rope_row_stride + head * rope_head_stride + rotary, exists, 0)
    for part in tl.static_range(PARTS):
        target = out_queries + ((row * PARTS + part) * padded_heads + head) * (LATENT + ROPE)
        tl.store(target + latent, nope)
        tl.store(target + LATENT + rotary, rope)

    if tl.program_id(1) < PARTS:  # each of a row's first programs also copies one part's slots
        place, out_row = tl.arange(0, BLOCK), row * PARTS + tl.program_id(1)
        column, in_part = tl.program_id(1) * PART_COLUMNS + place, place < PART_COLUMNS
        is_given = in_part & (row < rows) & (column < columns)
        slot = tl.load(slots + row * slots_row_stride + column, is_given, -1)
        tl.store(out_slots + out_row * PART_COLUMNS + place, slot, in_part)
        tl.store(out_lengths + out_row, tl.max(tl.where(slot >= 0, place, 0), 0) + 1)


@triton.jit
def _merge_parts_kernel(
    values: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    heads: int,
    padded_heads: int,
    to_log2: float,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    channel, exists = tl.arange(0, LATENT)[None, :], head < heads
    sums = log_sums + row * PARTS * padded_heads + head
    highest = tl.full((HEADS, 1), -1e30, tl.float32)
    for part in tl.static_range(PARTS):
        own = tl.load(sums + part * padded_heads, exists, 0)
        highest = tl.where(own == float("inf"), highest, tl.maximum(highest, own))

    total, merged = tl.zeros((HEADS, 1), tl.float32), tl.zeros((HEADS, LATENT), tl.float32)
    for part in tl.static_range(PARTS):
        own = tl.load(sums + part * padded_heads, exists, 0)
        is_filled = tl.abs(own) != float("inf")
        weight = tl.exp2((tl.where(is_filled, own, -float("inf")) - highest) * to_log2)
        source = values + ((row * PARTS + part) * padded_heads + head) * LATENT + channel
        merged += weight * tl.load(source, exists & is_filled, 0).to(tl.float32)
        total += weight
    merged /= tl.where(total == 0, 1, total)
    tl.store(out + (row * heads + head) * LATENT + channel, narrow(merged, tl.bfloat16), exists)


def _round_up(count: int, multiple: int) -> int:
    return max(1, cdiv(count, multiple)) * multiple


def cut_rows(
    q_nope: torch.Tensor, q_rope: torch.Tensor, slots: torch.Tensor, least_rows: int = 0
) -> Parts:
    """Repeat each row's queries for `PARTS` consecutive runs of its slots.

    q_nope: [rows, heads, 512] and q_rope: [rows, heads, 64], in bf16, and slots: [rows, k] int32.
        Rows and heads may be strided.
    least_rows: a smaller batch is first filled up with rows that select nothing.
    """
    check_tensor("q_nope", q_nope, (None, None, layout.LATENT), BF16, strided=True)
    (rows, heads, _), device = q_nope.shape, q_nope.device
    check_tensor("q_rope", q_rope, (rows, heads, layout.ROPE), BF16, device, strided=True)
    check_tensor("slots", slots, (rows, None), INT32, device, strided=True)
    check_int("least_rows", least_rows, 0)
    padded_rows, padded_heads = max(rows, least_rows), _round_up(heads, FLASHMLA_HEADS)
    width = _round_up(cdiv(slots.shape[1], PARTS), FLASHMLA_COLUMNS)
    out = Parts(
        q_nope.new_empty(padded_rows * PARTS, padded_heads, layout.LATENT + layout.ROPE),
        slots.new_empty(padded_rows * PARTS, width),
        slots.new_empty(padded_rows * PARTS),
    )
    if padded_rows:
        launch(
            _cut_kernel,
            (padded_rows, padded_heads // _HEADS),
            device,
            q_nope=q_nope,
            q_rope=q_rope,
            slots=slots,
            out_queries=out.queries,
            out_slots=out.slots,
            out_lengths=out.lengths,
            nope_row_stride=q_nope.stride(0),
            nope_head_stride=q_nope.stride(1),
            rope_row_stride=q_rope.stride(0),
            rope_head_stride=q_rope.stride(1),
            slots_row_stride=slots.stride(0),
            rows=rows,
            heads=heads,
            columns=slots.shape[1],
            PARTS=PARTS,
            PART_COLUMNS=width,
            BLOCK=triton.next_power_of_2(width),
            HEADS=_HEADS,
            LATENT=layout.LATENT,
            ROPE=layout.ROPE,
        )
    return out


def merge_parts(
    values: torch.Tensor, log_sums: torch.Tensor, base: float, out: torch.Tensor
) -> torch.Tensor:
    """Write each row's attention over all of its parts to `out`: [rows, heads, 512] bf16.

    values: [at least PARTS * rows, at least heads, 512] bf16, each part's own attention.
    log_sums: its softmax's denominator, as a float32 logarithm to `base`, by the same rows and
        heads. An infinity of either sign marks an empty part, whose values are not read.
    base: above 1, such as 2 or e.
    """
    check_tensor("out", out, (None, None, layout.LATENT), BF16)
    (rows, heads, _), device = out.shape, out.device
    check_tensor("values", values, (None, None, layout.LATENT), BF16, device)
    check_tensor("log_sums", log_sums, values.shape[:2], (torch.float32,), device)
    if not isinstance(base, (int, float)) or not 1 < base < math.inf:
        raise ValueError(f"base must be a finite number above 1, got {base!r}")
    if len(values) < PARTS * rows or values.shape[1] < heads:
        raise ValueError(f"values of {list(values.shape)} lack parts of out, {list(out.shape)}")
    claim_output("out", out, values=values, log_sums=log_sums)
    if out.numel():
        launch(
            _merge_parts_kernel,
            (rows, cdiv(heads, _HEADS)),
            device,
            values=values,
            log_sums=log_sums,
            out=out,
            heads=heads,
            padded_heads=values.shape[1],
            to_log2=math.log2(base),
            PARTS=PARTS,
            HEADS=_HEADS,
            LATENT=layout.LATENT,
        )
    return out

"""FP4 index scores in plain Triton, for the interpreter and other GPUs. It is not tuned."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.launch import INTERPRETED, launch, programs_per_row
from nsa_plugin.kernels.layouts import INDEX_FP4

BLOCK_KEYS = 8
"""An entry of `blocks` names so many neighbouring keys."""

_KEYS = 2048 if INTERPRETED else 64
_HEADS = 32


class Scoring(NamedTuple):
    """`fp4_index_scores`'s tensors."""

    q: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    page_table: torch.Tensor
    lengths: torch.Tensor
    blocks: torch.Tensor | None


@triton.jit
def _e2m1(code: tl.tensor) -> tl.tensor:
    """As the sign, lowest exponents and top of the fraction of a float16, a code is exact."""
    bits = (code & 8) << 12 | (code & 7) << 9
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def _ue8m0(exponent: tl.tensor) -> tl.tensor:
    """The top bit of the fraction turns the lowest exponent into 2^-127, the highest into NaN."""
    bits = exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _products(
    queries: tl.tensor,
    is_head: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    seen: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Return q · k for [keys, heads], given where each head, each key and its scales start.

    Channels that share a scale sum exactly, so a key's place among the others changes no bit.
    """
    words = codes.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, GROUP_CHANNELS // 8)
    channels = queries[None, :] + tl.arange(0, GROUP_CHANNELS)[:, None]
    products = tl.zeros([codes.shape[0], queries.shape[0]], tl.float32)
    for group in tl.static_range(GROUPS):
        packed = tl.load(words + group * (GROUP_CHANNELS // 8), seen[:, None], 0)
        values = _e2m1(packed[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :])
        scale = _ue8m0(tl.load(scales + group, seen, 0).to(tl.int32))
        keys = tl.reshape(values, [codes.shape[0], GROUP_CHANNELS]) * scale[:, None]
        own = tl.load(channels + group * GROUP_CHANNELS, is_head[None, :], 0).to(tl.float32)
        products += tl.dot(keys, own, input_precision="ieee")
    return products


@triton.jit
def _portable_fp4_scores_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    q_row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    weights_stride: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    blocks_stride: tl.tensor,
    out_stride: tl.tensor,
    heads: int,
    request_rows: int,
    cache_pages: int,
    page_size: int,
    table_keys: int,
    columns: int,
    CODE_BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + row), table_keys)
    page_table += row // request_rows * table_stride
    end = length
    if blocks is not None:
        end = columns

    start = tl.program_id(1) * KEYS
    while start < end:
        column = start + tl.arange(0, KEYS)
        position = column.to(tl.int64)
        if blocks is not None:
            block = tl.load(blocks + row * blocks_stride + column // BLOCK_KEYS, column < end, -1)
            position = block.to(tl.int64) * BLOCK_KEYS + column % BLOCK_KEYS
        seen = (position >= 0) & (position < length)
        page = tl.load(page_table + position // page_size, seen, -1).to(tl.int64)
        seen &= (page >= 0) & (page < cache_pages)

        codes = cache + page * page_stride + position % page_size * CODE_BYTES
        scales = cache + page * page_stride + page_size * CODE_BYTES + position % page_size * GROUPS
        score, first_head = tl.zeros([KEYS], tl.float32), 0
        while first_head < heads:
            head = (first_head + tl.arange(0, HEADS)).to(tl.int64)
            queries = q + row * q_row_stride + head * q_head_stride
            weight = tl.load(weights + row * weights_stride + head, head < heads, 0)
            products = _products(queries, head < heads, codes, scales, seen, GROUPS, GROUP_CHANNELS)
            score += tl.sum(tl.where(products < 0, 0, products) * weight.to(tl.float32)[None, :], 1)
            first_head += HEADS
        tl.store(
            out + row * out_stride + column, tl.where(seen, score, -float("inf")), column < end
        )
        start += tl.num_programs(1) * KEYS


def score(inputs: Scoring, page_size: int, out: torch.Tensor) -> None:
    (rows, columns), table = out.shape, inputs.page_table
    launch(
        _portable_fp4_scores_kernel,
        (rows, programs_per_row(rows, out.device, cdiv(columns, _KEYS))),
        out.device,
        **inputs._asdict(),
        out=out,
        q_row_stride=inputs.q.stride(0),
        q_head_stride=inputs.q.stride(1),
        weights_stride=inputs.weights.stride(0),
        page_stride=inputs.cache.stride(0),
        table_stride=table.stride(0),
        blocks_stride=0 if inputs.blocks is None else inputs.blocks.stride(0),
        out_stride=out.stride(0),
        heads=inputs.q.shape[1],
        request_rows=rows // len(table),
        cache_pages=len(inputs.cache),
        page_size=page_size,
        table_keys=table.shape[1] * page_size,
        columns=columns,
        CODE_BYTES=INDEX_FP4.nope_bytes,
        GROUPS=INDEX_FP4.groups,
        GROUP_CHANNELS=INDEX_FP4.group_channels,
        BLOCK_KEYS=BLOCK_KEYS,
        KEYS=_KEYS,
        HEADS=_HEADS,
    )

"""Block selection in plain Triton, for the interpreter and other GPUs. It is not tuned.

A program scores blocks for one row, and `select_topk` then finds the best.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_portable import find_request
from nsa_plugin.kernels.block_sparse.selection_inputs import CHANNELS, MAX_HEADS, Selecting
from nsa_plugin.kernels.common.launch import INTERPRETED, launch, programs_per_row
from nsa_plugin.kernels.common.rounding import widen_e4m3
from nsa_plugin.kernels.select.topk import select_topk

_KEYS = 2048 if INTERPRETED else 128
"""At a time. The interpreter pays by the operation, and a GPU by the register."""
_LARGEST_SCORE = tl.constexpr(torch.finfo(torch.float32).max)
"""Only a forced block scores more."""


@triton.jit
def _read(values: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """FP8 is passed as bytes."""
    loaded = tl.load(values, is_wanted, 0)
    if loaded.dtype == tl.uint8:
        loaded = widen_e4m3(loaded)
    return loaded.to(tl.float32)


@triton.jit
def _portable_block_scores_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    page_table: tl.tensor,
    cu_rows: tl.tensor,
    seq_lens: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    scores: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    scores_strides: tl.tuple,
    key_stride: tl.tensor,
    table_stride: tl.tensor,
    seq_lens_stride: tl.tensor,
    table_rows_stride: tl.tensor,
    out_row_stride: tl.tensor,
    first_row: int,
    rows: int,
    heads: int,
    requests: int,
    table_count: int,
    table_tokens: int,
    cache_keys: int,
    k: int,
    first_blocks: int,
    last_blocks: int,
    POOLED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKEN_TABLE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    KEY_TOKENS: tl.constexpr = BLOCK_SIZE if POOLED else 1
    BLOCK_KEYS: tl.constexpr = BLOCK_SIZE // KEY_TOKENS
    PAGE_KEYS: tl.constexpr = PAGE_SIZE // KEY_TOKENS
    place = tl.program_id(0).to(tl.int64)
    row = first_row + place
    request, later = find_request(row, cu_rows, rows, requests)
    length = tl.load(seq_lens + request * seq_lens_stride, request >= 0, 0).to(tl.int64)
    length = tl.minimum(tl.maximum(length, 0), table_tokens)
    tokens = length - later
    if positions is not None:
        tokens = tl.minimum(tl.load(positions + row), length - 1) + 1
    tokens = tl.where(request >= 0, tl.maximum(tokens, 0), 0)
    table_row = request
    if table_rows is not None:
        table_row = tl.load(table_rows + request * table_rows_stride, request >= 0, -1).to(tl.int64)
    has_table = (table_row >= 0) & (table_row < table_count)

    blocks = tokens // BLOCK_SIZE if POOLED else tl.cdiv(tokens, BLOCK_SIZE)
    if tl.program_id(1) == 0:
        tl.store(lengths + place, blocks.to(tl.int32))
        if POOLED:
            unfinished = tl.where(tokens % BLOCK_SIZE > 0, blocks, -1)
            tl.store(out + row * out_row_stride + k, unfinished.to(tl.int32))

    head, channel = tl.arange(0, HEADS).to(tl.int64)[None, :], tl.arange(0, CHANNELS)
    queries = _read(q + row * q_strides[0] + head * q_strides[1] + channel[:, None], head < heads)
    scores += place * scores_strides[1]
    start, end = tl.program_id(1) * KEYS, tl.where(blocks > k, blocks * BLOCK_KEYS, 0)
    while start < end:
        key = start + tl.arange(0, KEYS)
        column = key // PAGE_KEYS * (PAGE_SIZE if TOKEN_TABLE else 1)
        is_listed = (key < end) & has_table
        entry = tl.load(page_table + table_row * table_stride + column, is_listed, -1).to(tl.int64)
        slot = (entry // KEY_TOKENS if TOKEN_TABLE else entry * PAGE_KEYS) + key % PAGE_KEYS
        is_cached = (entry >= 0) & (slot < cache_keys)
        loaded = _read(keys + slot[:, None] * key_stride + channel[None, :], is_cached[:, None])
        products = tl.dot(loaded, queries, input_precision="ieee")
        if POOLED:
            tl.store(scores + key, tl.sum(tl.where(products > 0, products, 0), 1), key < end)
        else:
            products = tl.where(products == products, products, -float("inf"))
            largest = tl.max(tl.reshape(products, [KEYS // BLOCK_KEYS, BLOCK_KEYS, HEADS]), 1)
            block = (start // BLOCK_KEYS + tl.arange(0, KEYS // BLOCK_KEYS))[:, None]
            is_forced = (block < first_blocks) | (block >= blocks - last_blocks)
            score = tl.where(is_forced, float("inf"), tl.minimum(largest, _LARGEST_SCORE))
            tl.store(
                scores + head * scores_strides[0] + block, score, (block < blocks) & (head < heads)
            )
        start += tl.num_programs(1) * KEYS


def _as_read(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


def select(inputs: Selecting, out: torch.Tensor) -> None:
    q, table, table_rows, width = (
        inputs.q,
        inputs.page_table,
        inputs.table_rows,
        inputs.table_blocks,
    )
    slice_rows = inputs.slice_rows(4 * (inputs.selections * width + 1))
    scores = q.new_empty(inputs.selections, slice_rows, width, dtype=torch.float32)
    lengths = q.new_empty(slice_rows, dtype=torch.int32)
    most_programs = 1 if INTERPRETED else cdiv(inputs.table_tokens, inputs.key_tokens * _KEYS)
    for first, end in inputs.slices(slice_rows):
        launch(
            _portable_block_scores_kernel,
            (end - first, programs_per_row(end - first, q.device, most_programs)),
            q.device,
            q=_as_read(q),
            keys=_as_read(inputs.keys),
            page_table=table,
            cu_rows=inputs.cu_rows,
            seq_lens=inputs.seq_lens,
            positions=inputs.positions,
            table_rows=table_rows,
            scores=scores,
            lengths=lengths,
            out=out,
            q_strides=q.stride(),
            scores_strides=scores.stride(),
            key_stride=inputs.keys.stride(0),
            table_stride=table.stride(0),
            seq_lens_stride=inputs.seq_lens.stride(0),
            table_rows_stride=0 if table_rows is None else table_rows.stride(0),
            out_row_stride=out.stride(1),
            first_row=first,
            rows=q.shape[0],
            heads=q.shape[1],
            requests=len(inputs.seq_lens),
            table_count=table.shape[0],
            table_tokens=inputs.table_tokens,
            cache_keys=len(inputs.keys),
            k=inputs.k,
            first_blocks=inputs.first_blocks,
            last_blocks=inputs.last_blocks,
            POOLED=inputs.pooled,
            BLOCK_SIZE=inputs.block_size,
            PAGE_SIZE=inputs.page_size,
            TOKEN_TABLE=inputs.token_table,
            CHANNELS=CHANNELS,
            KEYS=_KEYS,
            HEADS=MAX_HEADS,
        )
        count = end - first
        for own, best in zip(scores, out[:, first:end, : inputs.k], strict=True):
            select_topk(own[:count], lengths[:count], inputs.k, out=best)

"""Block-sparse attention in plain Triton, for the interpreter and other GPUs. It is not tuned.

A program takes one row, so a row's bits never depend on its batch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common.launch import INTERPRETED, launch
from nsa_plugin.kernels.common.rounding import narrow, widen_e4m3
from nsa_plugin.kernels.select.slots import slots_of

_TOKENS = 512 if INTERPRETED else 16
"""At a time. The interpreter pays by the operation, and a GPU by the register."""
_HEADS = 16


@triton.jit
def find_request(
    row: tl.tensor, cu_rows: tl.tensor, rows: tl.tensor, requests: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the request that owns a row, or -1, and how many of its rows follow this one."""
    if cu_rows is None:
        each = rows // requests
        request, later = row // each, each - 1 - row % each
    else:
        low, high = row * 0, row * 0 + requests + 1
        while low < high:  # this counts the bounds that are not past the row
            middle = (low + high) // 2
            is_before = tl.load(cu_rows + middle) <= row
            low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
        request = tl.where(low <= requests, low - 1, -1)
        later = tl.minimum(tl.load(cu_rows + request + 1).to(tl.int64), rows) - 1 - row
    return request, later


@triton.jit
def _read(cache: tl.tensor, seen: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    values = tl.load(cache, seen[:, None], 0)
    if FP8:
        values = widen_e4m3(values)
    return values.to(tl.float32)


@triton.jit
def _portable_block_sparse_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    blocks: tl.tensor,
    page_table: tl.tensor,
    cu_rows: tl.tensor,
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    gathered: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    blocks_strides: tl.tuple,
    out_strides: tl.tuple,
    table_stride: tl.tensor,
    seq_lens_stride: tl.tensor,
    table_rows_stride: tl.tensor,
    requests: int,
    table_count: int,
    table_width: int,
    cache_slots: int,
    selected: int,
    group: int,
    scale: float,
    v_scale: float,
    BLOCK_SIZE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    FP8: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    kv_head = tl.program_id(1).to(tl.int64)
    request, later = find_request(row, cu_rows, rows, requests)
    length = tl.load(seq_lens + request * seq_lens_stride, request >= 0, 0).to(tl.int64)
    position = tl.minimum(tl.maximum(length, 0), table_width * ENTRY_TOKENS) - later - 1
    table_row = request
    if table_rows is not None:
        table_row = tl.load(table_rows + request * table_rows_stride, request >= 0, -1).to(tl.int64)
    is_owned = (table_row >= 0) & (table_row < table_count)

    member = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[:, None]
    head, channel = kv_head * group + member, tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + row * q_strides[0] + head * q_strides[1] + channel, member < group, 0)
    blocks += kv_head * blocks_strides[0] + row * blocks_strides[1]
    k_cache += kv_head * k_strides[1] + channel
    v_cache += kv_head * v_strides[1] + channel
    highest, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, WIDTH], tl.float32)

    start = 0
    while start < selected * BLOCK_SIZE:
        place = start + tl.arange(0, TOKENS)
        entry, inside = place // BLOCK_SIZE, place % BLOCK_SIZE
        first_token = tl.load(blocks + entry, entry < selected, -1).to(tl.int64) * BLOCK_SIZE
        first_token = tl.where(is_owned & (first_token <= position), first_token, -1)
        table = page_table + table_row * table_stride
        first_slot = slots_of(table, first_token, table_width, ENTRY_TOKENS)
        is_cached = (first_slot + BLOCK_SIZE <= cache_slots) & (first_slot % BLOCK_SIZE == 0)
        first_slot = tl.where(is_cached, first_slot, -1)
        if gathered is not None:
            is_new = (inside == 0) & (entry < selected) & (tl.program_id(2) == 0)
            tl.store(gathered + (kv_head * rows + row) * selected + entry, first_slot, is_new)

        seen = (first_slot >= 0) & (first_token + inside <= position)
        slot = (first_slot + inside)[:, None]
        keys = _read(k_cache + slot * k_strides[0], seen, FP8)
        scores = tl.dot(queries.to(tl.float32), tl.trans(keys), input_precision="ieee")
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, correction = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        values = _read(v_cache + slot * v_strides[0], seen, FP8)
        sums = sums * correction[:, None] + tl.dot(weights, values, input_precision="ieee")
        highest, total = raised, total * correction + tl.sum(weights, 1)
        start += TOKENS

    result = narrow(sums * (v_scale / tl.where(total == 0, 1, total))[:, None], tl.bfloat16)
    tl.store(out + row * out_strides[0] + head * out_strides[1] + channel, result, member < group)


def attend(inputs: Attending, gathered: torch.Tensor | None, out: torch.Tensor) -> None:
    (rows, _, width), table, table_rows = out.shape, inputs.page_table, inputs.table_rows
    k_cache, v_cache = inputs.k_cache, inputs.v_cache
    launch(
        _portable_block_sparse_kernel,
        (rows, k_cache.shape[1], cdiv(inputs.group, _HEADS)),
        out.device,
        q=inputs.q,
        k_cache=k_cache.view(torch.uint8) if inputs.is_fp8 else k_cache,
        v_cache=v_cache.view(torch.uint8) if inputs.is_fp8 else v_cache,
        blocks=inputs.blocks,
        page_table=table,
        cu_rows=inputs.cu_rows,
        seq_lens=inputs.seq_lens,
        table_rows=table_rows,
        gathered=gathered,
        out=out,
        q_strides=inputs.q.stride(),
        k_strides=k_cache.stride(),
        v_strides=v_cache.stride(),
        blocks_strides=inputs.blocks.stride(),
        out_strides=out.stride(),
        table_stride=table.stride(0),
        seq_lens_stride=inputs.seq_lens.stride(0),
        table_rows_stride=0 if table_rows is None else table_rows.stride(0),
        requests=len(inputs.seq_lens),
        table_count=table.shape[0],
        table_width=table.shape[1],
        cache_slots=len(k_cache),
        selected=inputs.blocks.shape[2],
        group=inputs.group,
        scale=float(inputs.scale * inputs.k_scale),
        v_scale=float(inputs.v_scale),
        BLOCK_SIZE=inputs.block_size,
        ENTRY_TOKENS=inputs.entry_tokens,
        WIDTH=width,
        FP8=inputs.is_fp8,
        TOKENS=_TOKENS,
        HEADS=_HEADS,
    )

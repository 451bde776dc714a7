"""The attention ops in plain Triton, for the interpreter and GPUs other than Hopper.

These compute in float32 and are not tuned. The server never picks them for speed.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.kernels.common.launch import INTERPRETED, launch
from nsa_plugin.kernels.common.rounding import narrow, widen_e4m3
from nsa_plugin.kernels.layouts import LATENT_FP8, V4_FP8

_LATENT, _ROPE = tl.constexpr(layout.LATENT), tl.constexpr(layout.ROPE)
_FP8_GROUP_CHANNELS = tl.constexpr(LATENT_FP8.group_channels)
_FP8_SCALES_OFFSET = tl.constexpr(LATENT_FP8.nope_bytes)
_FP8_ROPE_OFFSET = tl.constexpr(LATENT_FP8.rope_offset)
_FP8_ROW_BYTES = tl.constexpr(LATENT_FP8.row_bytes)
_V4_CHANNELS, _V4_NOPE = tl.constexpr(V4_FP8.channels), tl.constexpr(V4_FP8.nope_channels)
_V4_GROUP_CHANNELS = tl.constexpr(V4_FP8.group_channels)
_V4_ROW_BYTES, _V4_SCALE_BYTES = tl.constexpr(V4_FP8.row_bytes), tl.constexpr(V4_FP8.scale_bytes)
_BLOCK = 512 if INTERPRETED else 16
"""Tokens at a time. The interpreter pays by the operation, and a GPU by the register."""


@triton.jit
def _fold(
    scores: tl.tensor, values: tl.tensor, highest: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax."""
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights, correction = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
    sums = sums * correction[:, None] + tl.dot(weights, values, input_precision="ieee")
    return raised, total * correction + tl.sum(weights, 1), sums


@triton.jit
def _normalised(sums: tl.tensor, total: tl.tensor) -> tl.tensor:
    return narrow(sums / tl.where(total == 0, 1, total)[:, None], tl.bfloat16)


@triton.jit
def _with_sink(total: tl.tensor, highest: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """A row without tokens keeps its total of 0."""
    return total + tl.exp(tl.where(total == 0, float("-inf"), sink) - highest)


@triton.jit
def _portable_sparse_kernel(
    q_nope: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    nope_strides: tl.tuple,
    rope_strides: tl.tuple,
    out_strides: tl.tuple,
    slots_stride: tl.tensor,
    cache_slots: int,
    selected: int,
    heads: int,
    scale: float,
    FP8: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own_heads = (tl.program_id(1) * 16 + tl.arange(0, 16)).to(tl.int64)
    head = own_heads[:, None]
    latent, rotary = tl.arange(0, _LATENT)[None, :], tl.arange(0, _ROPE)[None, :]
    nope = tl.load(
        q_nope + row * nope_strides[0] + head * nope_strides[1] + latent, head < heads, 0
    )
    if ROTARY:
        rope = tl.load(
            q_rope + row * rope_strides[0] + head * rope_strides[1] + rotary, head < heads, 0
        )
    highest, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
    sums = tl.zeros([16, _LATENT], tl.float32)
    start = 0
    while start < selected:
        entry = start + tl.arange(0, BLOCK)
        slot = tl.load(slots + row * slots_stride + entry, entry < selected, -1).to(tl.int64)
        valid = (slot >= 0) & (slot < cache_slots)
        if FP8:
            token = cache + slot[:, None] * _FP8_ROW_BYTES
            scales = (token + _FP8_SCALES_OFFSET).to(tl.pointer_type(tl.float32))
            scales += latent // _FP8_GROUP_CHANNELS
            values = widen_e4m3(tl.load(token + latent, valid[:, None], 0))
            values *= tl.load(scales, valid[:, None], 0)
            tail = (token + _FP8_ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16))
        else:
            token = cache + slot[:, None] * (_LATENT + _ROPE * ROTARY)
            values = tl.load(token + latent, valid[:, None], 0).to(tl.float32)
            tail = token + _LATENT
        scores = tl.dot(nope.to(tl.float32), tl.trans(values), input_precision="ieee")
        if ROTARY:
            rotated = tl.load(tail + rotary, valid[:, None], 0).to(tl.float32)
            scores += tl.dot(rope.to(tl.float32), tl.trans(rotated), input_precision="ieee")
        scores = tl.where(valid[None, :], scores * scale, float("-inf"))
        highest, total, sums = _fold(scores, values, highest, total, sums)
        start += BLOCK
    if sinks is not None:
        total = _with_sink(total, highest, tl.load(sinks + own_heads, own_heads < heads, 0))
    to = out + row * out_strides[0] + head * out_strides[1] + latent
    tl.store(to, _normalised(sums, total), head < heads)


def sparse_mla(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    (rows, heads, _), fp8 = out.shape, kv_cache.dtype in layout.FP8
    launch(
        _portable_sparse_kernel,
        (rows, cdiv(heads, 16)),
        out.device,
        q_nope=q_nope,
        q_rope=q_rope,
        cache=kv_cache.view(torch.uint8) if fp8 else kv_cache,
        slots=slots,
        sinks=sinks,
        out=out,
        nope_strides=q_nope.stride(),
        rope_strides=q_rope.stride(),
        out_strides=out.stride(),
        slots_stride=slots.stride(0),
        cache_slots=len(kv_cache),
        selected=slots.shape[1],
        heads=heads,
        scale=float(scale),
        FP8=fp8,
        ROTARY=q_rope.shape[2] > 0,
        BLOCK=_BLOCK,
    )


class _Rows(NamedTuple):
    """A `CacheRows` as a kernel takes it."""

    cache: torch.Tensor
    page_stride: int
    page_size: int
    cache_slots: int
    slots: torch.Tensor
    slots_stride: int
    lengths: torch.Tensor | None
    width: int

    @classmethod
    def of(cls, rows: CacheRows) -> _Rows:
        cache, page_size, slots, lengths = rows
        paging = (cache.stride(0), page_size, len(cache) * page_size)
        return cls(
            cache.view(torch.uint8), *paging, slots, slots.stride(0), lengths, slots.shape[1]
        )


@triton.jit
def _fold_cache(
    queries: tl.tensor, rows: _Rows, scale: float, state: tl.tuple, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Advance the running softmax over this row's tokens in one cache."""
    highest, total, sums = state
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, _V4_CHANNELS)[None, :]
    length = tl.zeros((), tl.int32) + rows.width
    if rows.lengths is not None:
        length = tl.minimum(tl.load(rows.lengths + row), length)
    start = 0
    while start < length:
        entry = start + tl.arange(0, BLOCK)
        slot = tl.load(rows.slots + row * rows.slots_stride + entry, entry < length, -1)
        valid = (slot >= 0) & (slot < rows.cache_slots)
        slot = tl.where(valid, slot, 0).to(tl.int64)[:, None]
        page, nth = rows.cache + slot // rows.page_size * rows.page_stride, slot % rows.page_size
        token = page + nth * _V4_ROW_BYTES
        scales = (
            page + (tl.zeros_like(nth) + rows.page_size) * _V4_ROW_BYTES + nth * _V4_SCALE_BYTES
        )
        plain, rotary = (
            valid[:, None] & (channel < _V4_NOPE),
            valid[:, None] & (channel >= _V4_NOPE),
        )
        exponents = tl.load(scales + channel // _V4_GROUP_CHANNELS, plain, 0).to(tl.int32)
        values = widen_e4m3(tl.load(token + channel, plain, 0))
        values *= (exponents << 23).to(tl.float32, bitcast=True)
        tail = (token + _V4_NOPE).to(tl.pointer_type(tl.bfloat16))
        values += tl.load(tail + channel - _V4_NOPE, rotary, 0).to(tl.float32)
        scores = tl.dot(queries, tl.trans(values), input_precision="ieee")
        scores = tl.where(valid[None, :], scores * scale, float("-inf"))
        highest, total, sums = _fold(scores, values, highest, total, sums)
        start += BLOCK
    return highest, total, sums


@triton.jit
def _portable_window_kernel(
    q: tl.tensor,
    window: _Rows,
    compressed: _Rows | None,
    sinks: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    out_strides: tl.tuple,
    heads: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, _V4_CHANNELS)[None, :]
    own_heads = (tl.program_id(1) * 16 + tl.arange(0, 16)).to(tl.int64)
    head = own_heads[:, None]
    queries = tl.load(q + row * q_strides[0] + head * q_strides[1] + channel, head < heads, 0)
    highest, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
    state = (highest, total, tl.zeros([16, _V4_CHANNELS], tl.float32))
    state = _fold_cache(queries.to(tl.float32), window, scale, state, BLOCK)
    if compressed is not None:
        state = _fold_cache(queries.to(tl.float32), compressed, scale, state, BLOCK)
    highest, total, sums = state
    total = _with_sink(total, highest, tl.load(sinks + own_heads, own_heads < heads, 0))
    to = out + row * out_strides[0] + head * out_strides[1] + channel
    tl.store(to, _normalised(sums, total), head < heads)


def window(
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    rows, heads, _ = q.shape
    launch(
        _portable_window_kernel,
        (rows, cdiv(heads, 16)),
        out.device,
        q=q,
        window=_Rows.of(window),
        compressed=None if compressed is None else _Rows.of(compressed),
        sinks=sinks,
        out=out,
        q_strides=q.stride(),
        out_strides=out.stride(),
        heads=heads,
        scale=float(scale),
        BLOCK=min(_BLOCK, 128),
    )


@triton.jit
def _load_head(
    tensor: tl.tensor, strides: tl.tuple, token: tl.tensor, valid: tl.tensor, width: int
) -> tl.tensor:
    channel = tl.arange(0, 256)[None, :]
    at = tensor + token[:, None] * strides[0] + tl.program_id(1).to(tl.int64) * strides[1] + channel
    return tl.load(at, valid[:, None] & (channel < width), 0).to(tl.float32)


@triton.jit
def _portable_masked_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    chosen: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    longest: int,
    key_width: int,
    value_width: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(2)
    first_row = tl.load(query_bounds + request) + tl.program_id(0) * BLOCK
    end_row = tl.load(query_bounds + request + 1)
    if first_row >= end_row:
        return
    first_key = tl.load(key_bounds + request)
    length = tl.load(key_bounds + request + 1) - first_key
    row = first_row + tl.arange(0, BLOCK)
    position, is_query = length - (end_row - row), row < end_row
    queries = _load_head(q, q_strides, row, is_query, key_width)
    highest, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK, 256], tl.float32)
    start, stop = 0, tl.minimum(tl.minimum(length, longest), tl.max(position, 0) + 1)
    while start < stop:
        key = start + tl.arange(0, BLOCK)
        seen = is_query[:, None] & (key < stop)[None, :] & (key[None, :] <= position[:, None])
        attends = tl.load(chosen + row[:, None] * (longest + 1) + key[None, :], seen, 0) != 0
        keys = _load_head(k, k_strides, first_key + key, key < stop, key_width)
        values = _load_head(v, v_strides, first_key + key, key < stop, value_width)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(attends, scores, float("-inf"))
        highest, total, sums = _fold(scores, values, highest, total, sums)
        start += BLOCK
    channel, head = tl.arange(0, 256)[None, :], tl.program_id(1).to(tl.int64)
    if sinks is not None:
        total = _with_sink(total, highest, tl.load(sinks + head))
    to = out + row[:, None] * out_strides[0] + head * out_strides[1] + channel
    tl.store(to, _normalised(sums, total), is_query[:, None] & (channel < value_width))


def masked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    scale: float,
    longest: int,
    out: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    """Here the mask takes a byte for each pair, and has a last column for skipped entries."""
    (new, heads, key_width), requests = q.shape, len(cu_seqlens_q) - 1
    query_bounds = cu_seqlens_q.long().clamp(0, new)
    key_bounds = cu_seqlens_k.long().clamp(0, len(k))
    owner = torch.searchsorted(query_bounds[1:], torch.arange(new, device=q.device), right=True)
    position = indices - key_bounds[owner, None]
    position.masked_fill_((position < 0) | (position > longest), longest)
    chosen = q.new_zeros(new, longest + 1, dtype=torch.uint8).scatter_(1, position, 1)
    launch(
        _portable_masked_kernel,
        (cdiv(new, _BLOCK), heads, requests),
        out.device,
        q=q,
        k=k,
        v=v,
        chosen=chosen,
        query_bounds=query_bounds,
        key_bounds=key_bounds,
        sinks=sinks,
        out=out.zero_(),
        q_strides=q.stride(),
        k_strides=k.stride(),
        v_strides=v.stride(),
        out_strides=out.stride(),
        longest=longest,
        key_width=key_width,
        value_width=v.shape[2],
        scale=float(scale),
        BLOCK=_BLOCK,
    )

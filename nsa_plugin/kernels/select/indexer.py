"""The front of DeepSeek-V3.2's indexer: from its projections to FP8 queries and cached keys.

Each step rounds to bf16 as SGLang's separate kernels do, so keys can be shared with stock nodes.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import (
    BF16,
    INDEX,
    check_aligned,
    check_scale,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.launch import INTERPRETED, await_previous, launch, pdl_options
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.layouts import INDEX_FP8

WIDTH, ROTARY, PAGE_SIZE = INDEX_FP8.channels, 64, 64
PAGE_BYTES = PAGE_SIZE * INDEX_FP8.token_bytes
"""A page holds its keys, then a float32 scale for each."""
_PAGE_SIZE, _PAGE_BYTES = tl.constexpr(PAGE_SIZE), tl.constexpr(PAGE_BYTES)
_ROW_BYTES = tl.constexpr(INDEX_FP8.row_bytes)
_FLOAT32 = (torch.float32,)
_NARROW, _WIDE = 16, 64
"""A program's rows. Narrow programs finish sooner, and wide ones move more bytes."""
MAX_NARROW_ROWS = 1024
_PRODUCT_TYPE = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)
"""The interpreter cannot multiply matrices of bf16."""


@triton.jit
def _round(value: tl.tensor) -> tl.tensor:
    return narrow(value, tl.bfloat16).to(tl.float32)


@triton.jit
def _hadamard_64() -> tl.tensor:
    index = tl.arange(0, 64)
    shared = index[:, None] & index[None, :]
    is_odd = (0x96 >> ((shared ^ (shared >> 3)) & 7)) & 1  # 0x96 lists the parities of 0 to 7
    return tl.where(is_odd == 1, -1.0, 1.0).to(_PRODUCT_TYPE)


@triton.jit
def _rotate(
    front: tl.tensor,
    partner: tl.tensor,
    back: tl.tensor,
    angles: tl.tensor,
    hadamard: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Apply RoPE to the front half, then the Hadamard transform of 128 points to both.

    `partner` is `front` with its own halves swapped. Return both halves, and their largest value.
    """
    channel = tl.arange(0, 64)[None, :]
    cosine, sine = tl.load(angles + channel % 32), tl.load(angles + 32 + channel % 32)
    front = _round(front * cosine + tl.where(channel < 32, -partner, partner) * sine)
    first = tl.dot(front.to(_PRODUCT_TYPE), hadamard)
    second = tl.dot(back.to(_PRODUCT_TYPE), hadamard)
    front, back = _round((first + second) * 128**-0.5), _round((first - second) * 128**-0.5)
    return front, back, tl.max(tl.maximum(tl.abs(front), tl.abs(back)), 1)


@triton.jit
def _store_codes(
    to: tl.tensor, front: tl.tensor, back: tl.tensor, scale: tl.tensor, live: tl.tensor
) -> None:
    to, inverse = to[:, None] + tl.arange(0, 64)[None, :], (1 / scale)[:, None]
    front = narrow(tl.clamp(front * inverse, -448, 448, tl.PropagateNan.ALL), tl.float8e4nv)
    back = narrow(tl.clamp(back * inverse, -448, 448, tl.PropagateNan.ALL), tl.float8e4nv)
    tl.store(to, front.to(tl.uint8, bitcast=True), live[:, None])
    tl.store(to + 64, back.to(tl.uint8, bitcast=True), live[:, None])


@triton.jit
def _angles_of(table: tl.tensor, positions: tl.tensor, table_rows: int) -> tl.tensor:
    position = tl.minimum(tl.maximum(tl.load(positions).to(tl.int64), 0), table_rows - 1)
    return (table + position * 64)[:, None]


@triton.jit(do_not_specialize=["rows", "table_rows"], do_not_specialize_on_alignment=["positions"])
def _index_queries_kernel(
    queries: tl.tensor,
    gates: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    weights: tl.tensor,
    rows: int,
    table_rows: int,
    gate_scale: float,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, row = row < rows, tl.minimum(row, rows - 1)
    channel, hadamard = tl.arange(0, 64)[None, :], _hadamard_64()
    await_previous(PDL)
    angles = _angles_of(table, positions + row // HEADS, table_rows)
    at, gate = queries + row[:, None] * 128, tl.load(gates + row)
    front = tl.load(at + channel).to(tl.float32)
    partner = tl.load(at + (channel + 32) % 64).to(tl.float32)
    back = tl.load(at + 64 + channel).to(tl.float32)
    front, back, largest = _rotate(front, partner, back, angles, hadamard)
    # Rounded up to a power of two.
    bits = (tl.maximum(largest, 1e-4) * (1 / 448)).to(tl.int32, bitcast=True)
    scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    _store_codes(codes + row * 128, front, back, scale, live)
    tl.store(weights + row, gate * gate_scale * scale, live)


@triton.jit
def _affine(value: tl.tensor, gain: tl.tensor, bias: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return _round(value * tl.load(gain + channel) + tl.load(bias + channel))


@triton.jit(
    do_not_specialize=["tokens", "table_rows", "cache_slots"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _index_keys_kernel(
    keys: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    table_rows: int,
    cache_slots: int,
    eps: float,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, token = token < tokens, tl.minimum(token, tokens - 1)
    channel, hadamard = tl.arange(0, 64)[None, :], _hadamard_64()
    swapped = (channel + 32) % 64
    await_previous(PDL)
    angles = _angles_of(table, positions + token, table_rows)
    at, slot = keys + token[:, None] * 128, tl.load(slots + token).to(tl.int64)
    front = tl.load(at + channel).to(tl.float32)
    partner = tl.load(at + swapped).to(tl.float32)
    back = tl.load(at + 64 + channel).to(tl.float32)
    mean = tl.sum(front + back, 1)[:, None] / 128
    front, partner, back = front - mean, partner - mean, back - mean
    inverse = tl.rsqrt(tl.sum(front * front + back * back, 1) / 128 + eps)[:, None]
    front, back, largest = _rotate(
        _affine(front * inverse, gain, bias, channel),
        _affine(partner * inverse, gain, bias, swapped),
        _affine(back * inverse, gain, bias, 64 + channel),
        angles,
        hadamard,
    )
    scale = tl.maximum(largest, 1e-4) / 448
    live &= (slot >= 0) & (slot < cache_slots)
    page = cache + slot // _PAGE_SIZE * _PAGE_BYTES
    _store_codes(page + slot % _PAGE_SIZE * _ROW_BYTES, front, back, scale, live)
    scales = (page + _PAGE_SIZE * _ROW_BYTES).to(tl.pointer_type(tl.float32))
    tl.store(scales + slot % _PAGE_SIZE, scale, live)


def _empty_results(
    queries: torch.Tensor, gates: torch.Tensor, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(queries, dtype=torch.float8_e4m3fn), torch.empty_like(gates)


@operator(_empty_results, results=2)
def index_queries(
    queries: torch.Tensor,
    gates: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    gate_scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply RoPE and the Hadamard transform, and quantise each head with a power of two.

    queries: [tokens, heads, 128] bf16. RoPE turns the pairs (i, i + 32) of its first 64 channels.
    gates: [tokens, heads] float32.
    positions: [tokens] int32 or int64, clamped to `cos_sin`.
    cos_sin: [positions, 64] float32: 32 cosines, then 32 sines.

    Return the queries in float8, and [tokens, heads] weights: gate * gate_scale * the head's scale.
    """
    check_tensor("queries", queries, (None, None, WIDTH), BF16)
    check_tensor("gates", gates, queries.shape[:2], _FLOAT32, queries.device)
    _check_rope(queries, positions, cos_sin)
    check_scale("gate_scale", gate_scale)
    codes, weights = torch.empty_like(queries, dtype=torch.uint8), torch.empty_like(gates)
    if gates.numel():
        each = _NARROW if gates.numel() <= MAX_NARROW_ROWS else _WIDE
        launch(
            _index_queries_kernel,
            (cdiv(gates.numel(), each),),
            queries.device,
            queries=queries,
            gates=gates,
            positions=positions,
            table=cos_sin,
            codes=codes,
            weights=weights,
            rows=gates.numel(),
            table_rows=cos_sin.shape[0],
            gate_scale=float(gate_scale),
            HEADS=gates.shape[1],
            ROWS=each,
            **pdl_options(queries.device),
        )
    return codes.view(torch.float8_e4m3fn), weights


def store_index_keys(
    keys: torch.Tensor,
    gain: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    """Apply LayerNorm, RoPE and the Hadamard transform, quantise, and write to the index cache.

    keys: [tokens, 128] bf16. gain, bias: [128] float32.
    positions, cos_sin: as for `index_queries`.
    cache: [pages, 8448] uint8: 64 keys in e4m3, then their float32 scales, max(amax, 1e-4) / 448.
    slots: [tokens] int32 or int64. A token whose slot is outside the cache is dropped.
    """
    check_tensor("keys", keys, (None, WIDTH), BF16)
    tokens, device = keys.shape[0], keys.device
    check_tensor("gain", gain, (WIDTH,), _FLOAT32, device)
    check_tensor("bias", bias, (WIDTH,), _FLOAT32, device)
    check_scale("eps", eps)
    _check_rope(keys, positions, cos_sin)
    check_tensor("cache", cache, (None, PAGE_BYTES), (torch.uint8,), device)
    check_aligned("cache", cache, 4)
    check_tensor("slots", slots, (tokens,), INDEX, device)
    claim_output(
        "cache",
        cache,
        keys=keys,
        gain=gain,
        bias=bias,
        positions=positions,
        cos_sin=cos_sin,
        slots=slots,
    )
    if tokens:
        launch(
            _index_keys_kernel,
            (cdiv(tokens, _NARROW),),
            device,
            keys=keys,
            gain=gain,
            bias=bias,
            positions=positions,
            table=cos_sin,
            cache=cache,
            slots=slots,
            tokens=tokens,
            table_rows=cos_sin.shape[0],
            cache_slots=cache.shape[0] * PAGE_SIZE,
            eps=float(eps),
            ROWS=_NARROW,
            **pdl_options(device),
        )


def _check_rope(tokens: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> None:
    check_tensor("positions", positions, (tokens.shape[0],), INDEX, tokens.device)
    check_tensor("cos_sin", cos_sin, (None, ROTARY), _FLOAT32, tokens.device)
    if not cos_sin.shape[0]:
        raise ValueError("cos_sin must have at least one position")

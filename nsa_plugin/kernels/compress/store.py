"""Device functions that quantise one compressed row into SGLang's paged caches.

The attention cache is `layouts.V4_FP8`, and the indexer's is `layouts.INDEX_FP8`. A page of either
holds its tokens' values, then their scales.
"""

import triton
import triton.language as tl

from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.layouts import INDEX_FP8, V4_FP8

FP8_MAX = tl.constexpr(448.0)
LEAST_PEAK = tl.constexpr(1e-4)

_NOPE_CHANNELS = tl.constexpr(V4_FP8.nope_channels)
_GROUP_CHANNELS = tl.constexpr(V4_FP8.group_channels)
_GROUPS = tl.constexpr(V4_FP8.groups)
_BLOCKS = tl.constexpr(V4_FP8.channels // V4_FP8.group_channels)
"""The rotary channels form one more block after the groups, which has no scale."""
_ROPE_SHIFT = tl.constexpr(V4_FP8.nope_channels - V4_FP8.rope_offset // 2)
"""In a row read as bf16, a rotary channel stands so many places before its own number."""
_SCALE_BYTES = tl.constexpr(V4_FP8.scale_bytes)
_ROW_BYTES = tl.constexpr(V4_FP8.row_bytes)
_INDEX_ROW_BYTES = tl.constexpr(INDEX_FP8.row_bytes)


@triton.jit
def store_attention_row(
    value: tl.tensor, page: tl.tensor, nth: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> None:
    value = tl.reshape(narrow(value, tl.bfloat16), (_BLOCKS, _GROUP_CHANNELS))
    block = tl.arange(0, _BLOCKS)[:, None]
    channel = block * _GROUP_CHANNELS + tl.arange(0, _GROUP_CHANNELS)[None, :]
    peak = tl.max(tl.abs(value.to(tl.float32)), 1, keep_dims=True)
    # The least power of two that is at least peak / 448, where 448 is 1.75 * 2**8.
    exponent = ((tl.maximum(peak, LEAST_PEAK).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    codes = narrow(value.to(tl.float32) * inverse, tl.float8e4nv).to(tl.uint8, bitcast=True)

    token = page + nth * _ROW_BYTES
    tl.store(token + channel, codes, mask & (channel < _NOPE_CHANNELS))
    rotary = token.to(tl.pointer_type(tl.bfloat16)) + channel - _ROPE_SHIFT
    tl.store(rotary, value, mask & (channel >= _NOPE_CHANNELS))
    scales = page + PAGE_SIZE * _ROW_BYTES + nth * _SCALE_BYTES + block
    tl.store(scales, exponent.to(tl.uint8), mask & (block < _GROUPS))


@triton.jit
def _butterfly(value: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Turn each pair (a, b) that lies DISTANCE apart into (a + b, a - b)."""
    pairs = tl.reshape(value, (64 // DISTANCE, 2, DISTANCE))
    total = tl.sum(pairs, 1, keep_dims=True)
    second = tl.arange(0, 2)[None, :, None] == 1
    return tl.reshape(tl.where(second, total - 2 * pairs, total), (128,))


@triton.jit
def store_indexer_row(
    value: tl.tensor, page: tl.tensor, nth: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> None:
    for stage in tl.static_range(7):
        value = _butterfly(value, 1 << stage)
    value *= 128**-0.5
    scale = tl.maximum(tl.max(tl.abs(value), 0), LEAST_PEAK) / FP8_MAX
    codes = narrow(value * (1 / scale), tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(page + nth * _INDEX_ROW_BYTES + tl.arange(0, _INDEX_ROW_BYTES), codes, mask)
    scales = (page + PAGE_SIZE * _INDEX_ROW_BYTES).to(tl.pointer_type(tl.float32))
    tl.store(scales + nth, scale, mask)

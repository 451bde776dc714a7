"""Device functions that quantise one compressed row into SGLang's paged caches.

A page holds its tokens' values, then their scales:

| Cache | Values of a token | Scales of a token |
|---|---|---|
| attention, head 512 | 448 FP8, then 64 bf16 | seven powers of two, one per 64 values; one spare |
| indexer, head 128 | 128 FP8, after a Hadamard rotation | one float32 |
"""

import triton
import triton.language as tl

from nsa_plugin.kernels.common.rounding import narrow

FP8_MAX = tl.constexpr(448.0)
LEAST_PEAK = tl.constexpr(1e-4)


@triton.jit
def store_attention_row(
    value: tl.tensor, page: tl.tensor, nth: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> None:
    value = tl.reshape(narrow(value, tl.bfloat16), (8, 64))
    block = tl.arange(0, 8)[:, None]
    channel = block * 64 + tl.arange(0, 64)[None, :]
    peak = tl.max(tl.abs(value.to(tl.float32)), 1, keep_dims=True)
    # The least power of two that is at least peak / 448, where 448 is 1.75 * 2**8.
    exponent = ((tl.maximum(peak, LEAST_PEAK).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    codes = narrow(value.to(tl.float32) * inverse, tl.float8e4nv).to(tl.uint8, bitcast=True)

    token = page + nth * 576
    tl.store(token + channel, codes, mask & (channel < 448))
    tl.store(token.to(tl.pointer_type(tl.bfloat16)) + channel - 224, value, mask & (channel >= 448))
    tl.store(page + PAGE_SIZE * 576 + nth * 8 + block, exponent.to(tl.uint8), mask & (block < 7))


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
    tl.store(page + nth * 128 + tl.arange(0, 128), codes, mask)
    tl.store((page + PAGE_SIZE * 128).to(tl.pointer_type(tl.float32)) + nth, scale, mask)

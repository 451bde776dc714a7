"""Conversions between float32 and the smaller float types."""

import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even, as the GPU does. The interpreter needs help: it truncates."""
    if _INTERPRETED:
        if dtype == tl.bfloat16:
            bits = value.to(tl.int32, bitcast=True)
            rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
            value = tl.where(value == value, rounded, 0x7FC0).to(tl.bfloat16, bitcast=True)
        elif dtype == tl.float8e4nv:
            bits = tl.abs(value).to(tl.int32, bitcast=True)
            normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
            code = tl.where(normal < 8, (tl.abs(value) * 512 + 0.5).to(tl.int32), normal)
            code = tl.where(value == value, tl.minimum(code, 0x7E), 0x7F)
            code |= tl.where(value < 0, 0x80, 0)
            value = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return value.to(dtype)


@triton.jit
def widen_e4m3(code: tl.tensor) -> tl.tensor:
    """Return the float32 that a byte stands for, on any GPU. Only newer ones have the type."""
    magnitude = (code & 0x7F).to(tl.int32)
    normal = ((magnitude + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    value = tl.where(magnitude < 8, magnitude.to(tl.float32) / 512, normal)
    value = tl.where(magnitude == 0x7F, float("nan"), value)
    return tl.where(code >= 0x80, -value, value)

"""The latent KV cache as an argument: its layouts, and the check of a tensor against them."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.common.checks import BF16, check_aligned, check_tensor
from nsa_plugin.kernels.layouts import FP8_DTYPES, LATENT_BF16, LATENT_FP8, LATENT_NOPE, CacheLayout

LATENT, ROPE = LATENT_BF16.nope_channels, LATENT_BF16.rope_channels
"""A key and an absorbed query have these channels. Only GLM-5.3-Flash's lack the rotary ones."""
FP8_ROW_BYTES = LATENT_FP8.row_bytes
FP8 = FP8_DTYPES


def latent_layout(fp8: bool, rotary: bool = True) -> CacheLayout:
    if rotary:
        return LATENT_FP8 if fp8 else LATENT_BF16
    if fp8:
        raise ValueError("kv_cache must be torch.bfloat16 if it has no rotary channels")
    return LATENT_NOPE


def has_rotary(kv_cache: torch.Tensor) -> bool:
    return kv_cache.shape[-1:] != (LATENT,)


def check_cache(
    kv_cache: torch.Tensor, device: torch.device, fp8_only: bool = False, rotary: bool = True
) -> None:
    check_tensor("kv_cache", kv_cache, (None, None), FP8 if fp8_only else (*BF16, *FP8), device)
    own = latent_layout(kv_cache.dtype in FP8, rotary)
    width = own.row_bytes if own.is_fp8 else own.channels
    slots, columns = kv_cache.shape
    if columns != width:
        raise ValueError(f"kv_cache must have shape [any, {width}], got {[slots, columns]}")
    check_aligned("kv_cache", kv_cache, 16)
    if slots >= 2**31:
        raise ValueError(f"kv_cache must have fewer than 2**31 slots, got {slots}")

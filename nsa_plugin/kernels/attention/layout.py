"""A row of SGLang's latent KV cache."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.common.checks import BF16, check_aligned, check_tensor

LATENT, ROPE = 512, 64
"""A bf16 row is these channels, one after the other."""
FP8_ROW_BYTES = 656
"""512 e4m3 values, an fp32 scale for each 128 of them, then the 64 rotary channels in bf16."""
FP8 = (torch.uint8, torch.float8_e4m3fn)


def check_cache(kv_cache: torch.Tensor, device: torch.device, fp8_only: bool = False) -> None:
    check_tensor("kv_cache", kv_cache, (None, None), FP8 if fp8_only else (*BF16, *FP8), device)
    width = FP8_ROW_BYTES if kv_cache.dtype in FP8 else LATENT + ROPE
    check_tensor("kv_cache", kv_cache, (None, width), (kv_cache.dtype,))
    check_aligned("kv_cache", kv_cache, 16)
    if len(kv_cache) >= 2**31:
        raise ValueError(f"kv_cache must have fewer than 2**31 slots, got {len(kv_cache)}")

"""Quantise new tokens and write them to an FP8 KV cache, in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.checks import BF16, INDEX, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import await_previous, chained, launch
from nsa_plugin.kernels.common.rounding import narrow


@triton.jit(
    do_not_specialize=["first_slot", "cache_slots"], do_not_specialize_on_alignment=["slots"]
)
def _store_kernel(
    k_nope: tl.tensor,
    k_rope: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    nope_stride: int,
    rope_stride: int,
    first_slot: int,
    cache_slots: int,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group, rotary = tl.arange(0, 4), tl.arange(0, 64)
    channel = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    await_previous(CHAINED)
    slot = tl.load(slots + token).to(tl.int64)
    latent = tl.load(k_nope + token * nope_stride + channel).to(tl.float32)
    rotated = tl.load(k_rope + token * rope_stride + rotary)
    if (slot >= first_slot) & (slot < cache_slots):
        scale = tl.max(tl.abs(latent), 1) / 448
        scaled = latent * (1 / tl.where(scale == 0, 1, scale))[:, None]
        codes = narrow(tl.clamp(scaled, -448, 448, tl.PropagateNan.ALL), tl.float8e4nv)
        row = cache + slot * 656
        tl.store(row + channel, codes.to(tl.uint8, bitcast=True))
        tl.store((row + 512).to(tl.pointer_type(tl.float32)) + group, scale)
        tl.store((row + 528).to(tl.pointer_type(tl.bfloat16)) + rotary, rotated)


def store_fp8_kv(
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    first_slot: int = 0,
) -> None:
    """Write each token to its slot, with the scale amax / 448 for each 128 latent channels.

    k_nope: [tokens, 512] bf16, and k_rope: [tokens, 64]. Tokens may be strided.
    kv_cache: [slots, 656] uint8 or float8, in SGLang's FP8 layout.
    slots: [tokens] int32 or int64. A token whose slot is before `first_slot`, or past the cache,
        is dropped.
    """
    check_tensor("k_nope", k_nope, (None, layout.LATENT), BF16, strided=True)
    tokens, device = len(k_nope), k_nope.device
    check_tensor("k_rope", k_rope, (tokens, layout.ROPE), BF16, device, strided=True)
    layout.check_cache(kv_cache, device, fp8_only=True)
    check_tensor("slots", slots, (tokens,), INDEX, device)
    check_int("first_slot", first_slot, 0)
    claim_output("kv_cache", kv_cache, k_nope=k_nope, k_rope=k_rope, slots=slots)
    if tokens:
        launch(
            _store_kernel,
            (tokens,),
            device,
            k_nope=k_nope,
            k_rope=k_rope,
            cache=kv_cache.view(torch.uint8),
            slots=slots,
            nope_stride=k_nope.stride(0),
            rope_stride=k_rope.stride(0),
            first_slot=first_slot,
            cache_slots=len(kv_cache),
            num_warps=2,
            **chained(device),
        )

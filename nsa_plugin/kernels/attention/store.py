"""Quantise new tokens and write them to an FP8 KV cache, in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.checks import BF16, INDEX, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import await_previous, launch, pdl_options
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.layouts import LATENT_FP8

_GROUPS = tl.constexpr(LATENT_FP8.groups)
_GROUP_CHANNELS = tl.constexpr(LATENT_FP8.group_channels)
_ROPE_CHANNELS = tl.constexpr(LATENT_FP8.rope_channels)
_SCALES_OFFSET = tl.constexpr(LATENT_FP8.nope_bytes)
_ROPE_OFFSET = tl.constexpr(LATENT_FP8.rope_offset)
_ROW_BYTES = tl.constexpr(LATENT_FP8.row_bytes)
_LEAST_SCALE = tl.constexpr(2.0**-126)
"""This is the least normal float32. The reciprocal of a much smaller scale would overflow."""


@triton.jit(
    do_not_specialize=["first_slot", "cache_slots"], do_not_specialize_on_alignment=["slots"]
)
def _store_kernel(
    k_nope: tl.tensor,
    k_rope: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    nope_stride: tl.tensor,
    rope_stride: tl.tensor,
    first_slot: int,
    cache_slots: int,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group, rotary = tl.arange(0, _GROUPS), tl.arange(0, _ROPE_CHANNELS)
    channel = group[:, None] * _GROUP_CHANNELS + tl.arange(0, _GROUP_CHANNELS)[None, :]
    await_previous(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    latent = tl.load(k_nope + token * nope_stride + channel).to(tl.float32)
    rotated = tl.load(k_rope + token * rope_stride + rotary)
    if (slot >= first_slot) & (slot < cache_slots):
        peak = tl.max(tl.abs(latent), 1)
        scale = tl.where((peak > 0) & (peak < 448 * _LEAST_SCALE), _LEAST_SCALE, peak / 448)
        scaled = latent * (1 / tl.where(scale == 0, 1, scale))[:, None]
        codes = narrow(tl.clamp(scaled, -448, 448, tl.PropagateNan.ALL), tl.float8e4nv)
        row = cache + slot * _ROW_BYTES
        tl.store(row + channel, codes.to(tl.uint8, bitcast=True))
        tl.store((row + _SCALES_OFFSET).to(tl.pointer_type(tl.float32)) + group, scale)
        tl.store((row + _ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)) + rotary, rotated)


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

    A scale is 0 for a group of zeros, and otherwise at least 2**-126.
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
            **pdl_options(device),
        )

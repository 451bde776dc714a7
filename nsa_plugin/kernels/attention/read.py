"""Read tokens of a latent KV cache as bf16 rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.checks import BF16, INDEX, check_tensor
from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.rounding import narrow, widen_e4m3

_TOKENS = 8


@triton.jit(do_not_specialize=["tokens", "cache_slots"], do_not_specialize_on_alignment=["slots"])
def _read_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    tokens: int,
    cache_slots: int,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    exists = token < tokens
    slot = tl.load(slots + token, exists, -1).to(tl.int64)
    inside = (slot >= 0) & (slot < cache_slots)
    row, target = cache + slot * ROW_BYTES, out + token * (LATENT + ROPE)

    for group in tl.static_range(LATENT // GROUP):
        channel = group * GROUP + tl.arange(0, GROUP)[None, :]
        if ROW_BYTES == 2 * (LATENT + ROPE):
            latent = tl.load(row.to(tl.pointer_type(tl.bfloat16)) + channel, inside, 0)
        else:
            scale = tl.load((row + LATENT).to(tl.pointer_type(tl.float32)) + group, inside, 0)
            latent = narrow(widen_e4m3(tl.load(row + channel, inside, 0)) * scale, tl.bfloat16)
        tl.store(target + channel, latent, exists)

    if ROPE > 0:
        rotary = tl.arange(0, ROPE)[None, :]
        tail = (row + ROW_BYTES - 2 * ROPE).to(tl.pointer_type(tl.bfloat16))
        tl.store(target + LATENT + rotary, tl.load(tail + rotary, inside, 0), exists)


def read_kv(kv_cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Return the [tokens, 576] bf16 values of the tokens in `slots`.

    kv_cache: [slots, 576] bf16, or [slots, 656] in SGLang's FP8 layout. One of [slots, 512] bf16
        has no rotary channels, and then neither has the result.
    slots: [tokens] int32 or int64. One outside the cache gives zeros.
    """
    check_tensor("kv_cache", kv_cache, (None, None), (*BF16, *layout.FP8))
    device, rotary = kv_cache.device, layout.has_rotary(kv_cache)
    layout.check_cache(kv_cache, device, rotary=rotary)
    check_tensor("slots", slots, (None,), INDEX, device)
    tokens, rope = slots.shape[0], layout.ROPE * rotary
    out = kv_cache.new_empty(tokens, layout.LATENT + rope, dtype=torch.bfloat16)
    if tokens:
        cache = kv_cache.view(torch.uint8)
        launch(
            _read_kernel,
            (cdiv(tokens, _TOKENS),),
            device,
            cache=cache,
            slots=slots,
            out=out,
            tokens=tokens,
            cache_slots=cache.shape[0],
            LATENT=layout.LATENT,
            ROPE=rope,
            GROUP=128,
            ROW_BYTES=cache.shape[1],
            TOKENS=_TOKENS,
        )
    return out

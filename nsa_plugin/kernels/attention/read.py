"""Read tokens of a latent KV cache as bf16 rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.checks import INDEX, check_tensor
from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.rounding import narrow, widen_e4m3

_TOKENS = 8


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _read_fp8_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    tokens: int,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    exists = token < tokens
    row = cache + tl.load(slots + token, exists, 0).to(tl.int64) * ROW_BYTES
    target = out + token * (LATENT + ROPE)

    group = tl.arange(0, LATENT // GROUP)[None, :, None]
    channel = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    scales = tl.load((row + LATENT).to(tl.pointer_type(tl.float32))[:, None, None] + group)
    latent = widen_e4m3(tl.load(row[:, None, None] + channel)) * scales
    tl.store(target[:, None, None] + channel, narrow(latent, tl.bfloat16), exists[:, None, None])

    rotary = tl.arange(0, ROPE)[None, :]
    tail = (row + ROW_BYTES - 2 * ROPE).to(tl.pointer_type(tl.bfloat16))
    tl.store(target[:, None] + LATENT + rotary, tl.load(tail[:, None] + rotary), exists[:, None])


def read_kv(kv_cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Return the [tokens, 576] bf16 values of the tokens in `slots`, which must be in the cache.

    kv_cache: [slots, 576] bf16, or [slots, 656] in SGLang's FP8 layout.
    slots: [tokens] int32 or int64.
    """
    device = kv_cache.device
    layout.check_cache(kv_cache, device)
    check_tensor("slots", slots, (None,), INDEX, device)
    if kv_cache.dtype == torch.bfloat16:
        return kv_cache.index_select(0, slots)
    out = kv_cache.new_empty(len(slots), layout.LATENT + layout.ROPE, dtype=torch.bfloat16)
    if len(slots):
        launch(
            _read_fp8_kernel,
            (triton.cdiv(len(slots), _TOKENS),),
            device,
            cache=kv_cache.view(torch.uint8),
            slots=slots,
            out=out,
            tokens=len(slots),
            LATENT=layout.LATENT,
            ROPE=layout.ROPE,
            GROUP=128,
            ROW_BYTES=layout.FP8_ROW_BYTES,
            TOKENS=_TOKENS,
        )
    return out

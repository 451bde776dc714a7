"""New tokens are quantised and written to an FP8 cache in one launch, where stock takes several."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.store import store_fp8_kv
from nsa_plugin.kernels.common.checks import INDEX
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import wraps

_WRITE = wraps(
    "sglang.srt.mem_cache.memory_pool.MLATokenToKVPool._write_mla_kv_buffer",
    "dst_buffer, loc, cache_k_nope, cache_k_rope",
    "One kernel quantises and stores.",
    mirrored=True,
)


class Fp8Store(Feature[DsaModel]):
    name, switch, seams = "fused FP8 KV store", "decode", (_WRITE,)

    def applies(self) -> bool:
        return self.model.shape.kv == "FP8"

    def obstacle(self) -> str | None:
        pool = self.model.backend.token_to_kv_pool
        if not hasattr(pool, _WRITE.name):
            return f"the cache is a {type(pool).__name__}"
        if getattr(pool, "kv_scale_ue8m0", False):
            return "the cache's scales are powers of two"
        return self.model.attention_obstacle()

    def install(self) -> None:
        changes.wrap_on(self.model.backend.token_to_kv_pool, _WRITE, _store)

    def warm_up(self) -> None:
        for dtype in INDEX:
            slots = torch.zeros(1, dtype=dtype, device=self.model.device)
            token = slots.new_zeros(1, layout.LATENT + layout.ROPE, dtype=torch.bfloat16)
            cache = slots.new_zeros(1, layout.FP8_ROW_BYTES, dtype=torch.uint8)
            store_fp8_kv(token[:, : layout.LATENT], token[:, layout.LATENT :], cache, slots)


def _store(
    stock: Callable[..., None],
    cache: torch.Tensor,
    slots: torch.Tensor,
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
) -> None:
    # Slot 0 takes the padding rows, whose values may be NaN, and stock's kernels may read it.
    store_fp8_kv(
        k_nope.flatten(1), k_rope.flatten(1), cache.flatten(1), slots.contiguous(), first_slot=1
    )

"""FlashMLA's sparse kernels, called so that one block serves each row, whatever the batch."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.parts import PARTS, Parts
from nsa_plugin.serving.stock.seam import calls

_PAGE_SIZE = 64
# Only a GPU can load the library. So no feature lists these, and a warm-up finds what is amiss.
_SPARSE, _METADATA, _WITH_CACHE = SEAMS = tuple(
    calls(
        f"sglang.kernels.ops.attention.flash_mla_interface.{name}",
        "...",
        "It attends to the fixed parts of each row.",
        older_path=f"sgl_kernel.flash_mla.{name}",
    )
    for name in ("flash_mla_sparse_fwd", "get_mla_metadata", "flash_mla_with_kvcache")
)


class Attended(NamedTuple):
    values: torch.Tensor
    log_sums: torch.Tensor
    base: float
    """The logarithms' base."""


class UnsplitAttention:
    """It serves one model, whose batches all have the same heads and width of selection."""

    def __init__(self, fp8: bool, sms: int) -> None:
        self._fp8, self._schedule = fp8, None
        self.least_rows = sms // (2 * PARTS) + 1 if fp8 else 0
        """The FP8 kernel splits rows unless their parts fill over half of the SMs."""

    def __call__(self, parts: Parts, cache: torch.Tensor, scale: float) -> Attended:
        """The first call must not be in a graph's capture, since its schedule is kept."""
        if self._fp8:
            return self._attend_to_fp8(parts, cache, scale)
        values, _, log_sums = _SPARSE(
            parts.queries, cache[:, None], parts.slots[:, None], scale, topk_length=parts.lengths
        )
        return Attended(values, log_sums, base=2)

    def _attend_to_fp8(self, parts: Parts, cache: torch.Tensor, scale: float) -> Attended:
        """All rows are one request's queries, so one schedule fits any number of them."""
        kept: Any = self._schedule or _METADATA()[0]
        schedule = self._schedule = dataclasses.replace(kept, have_initialized=False)
        values, log_sums = _WITH_CACHE(
            q=parts.queries[None],
            k_cache=cache.view(-1, _PAGE_SIZE, 1, cache.shape[1]),
            block_table=None,
            cache_seqlens=None,
            head_dim_v=layout.LATENT,
            tile_scheduler_metadata=schedule,
            softmax_scale=scale,
            is_fp8_kvcache=True,
            indices=parts.slots[None],
        )
        if len(schedule.tile_scheduler_metadata) > 1:
            raise RuntimeError("this FlashMLA splits rows, so their bits would follow the batch")
        return Attended(values[0], log_sums[0].T.contiguous(), base=math.e)

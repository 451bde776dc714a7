"""Deterministic attention for a rank with many heads, as under data-parallel attention.

Our kernel reads each token again for every 16 heads, and FlashMLA once for 64. But FlashMLA either
gives a row one block, which leaves the GPU idle in a small batch, or splits rows by the batch. So
we cut every row into the same parts, have FlashMLA attend to each, and merge the results.
"""

from __future__ import annotations

from functools import cached_property, partial

import torch

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.parts import FLASHMLA_HEADS, cut_rows, merge_parts
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention.gathered import (
    Call,
    GatheredDecode,
    GatheredPrefill,
    SlotAttention,
)
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock.flashmla import UnsplitAttention
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.attention import compare_gathered

_ROWS_AT_ONCE = 1056
"""Their parts fill whole waves of an H100 or H200. At 64 heads they take 0.3 GB, or 0.85 in FP8."""


def attend_in_parts(
    kernel: UnsplitAttention,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `sparse_mla_attention`'s result, with bits that depend on no other row."""
    out = q_nope.new_empty(q_nope.shape) if out is None else out
    for first in range(0, len(out), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        parts = cut_rows(q_nope[rows], q_rope[rows], slots[rows], kernel.least_rows)
        merge_parts(*kernel(parts, cache, scale), out[rows])
    return out


class AttentionInParts(SlotAttention):
    name, switch, kernel = "FlashMLA in fixed parts of each row", "decode", "parts"
    needs = (GatheredDecode, GatheredPrefill)
    op = Op(
        "parts attention",
        "attention",
        # FlashMLA rounds an FP8 cache so, and the reference must too.
        partial(compare_gathered, key_dtype=torch.bfloat16, scale_dtype=torch.bfloat16),
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return launch.deterministic

    def applies(self) -> bool:
        heads, kv = self.model.shape.heads, self.model.shape.kv
        return self.model.has_rope and costs.MAX_GATHERED_HEADS[kv] < heads <= 2 * FLASHMLA_HEADS

    @cached_property
    def _flashmla(self) -> UnsplitAttention:
        return UnsplitAttention(self.model.shape.kv == "FP8", self.model.gpu.sms)

    def warm_up(self) -> None:
        shape = (1, self.model.shape.heads, layout.LATENT + layout.ROPE)
        q = torch.zeros(shape, dtype=torch.bfloat16, device=self.model.device)
        slots = torch.full((1, self.model.top_k), -1, dtype=torch.int32, device=q.device)
        q_nope, q_rope = q.split([layout.LATENT, layout.ROPE], 2)
        attend_in_parts(self._flashmla, q_nope, q_rope, self.model.first_cache(), slots, 1.0)

    def launch(
        self, batch: DsaBatch, layer_id: int, call: Call, out: torch.Tensor | None
    ) -> torch.Tensor:
        return attend_in_parts(self._flashmla, *call.inputs, out)

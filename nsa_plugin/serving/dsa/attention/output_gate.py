"""Hy4's gate on attention's output, which lies in the stretch that masked attention replaces."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.serving.dsa.attention.sinks import SINCE
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock.seam import calls

_APPLY = calls(
    "sglang.srt.models.hunyuan_v4.HYV4Attention.apply_attention_output_gate",
    "attn_out, gate",
    "It gates masked attention's result.",
    since=SINCE,
    differs_before=True,
)


class OutputGate(Feature[DsaModel]):
    name, switch, seams = "the output gate after masked attention", "prefill", (_APPLY,)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return bool(getattr(launch.config, "gated_mla", False))

    def apply(self, layer: Any, heads: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        """`gate` is what the layer prepared from its input."""
        return layer.apply_attention_output_gate(heads, gate)

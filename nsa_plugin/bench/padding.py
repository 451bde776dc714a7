"""Make DeepSeek-V4's attention pad its heads in a lone worker, as it does on one of many ranks.

The config already has one rank's heads. Stock pads those and their sinks to 64 only where a layer's
`attn_tp_size` is above 1, and FlashMLA then computes all 64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_PADDING_METHODS = ("_kernel_num_heads", "_local_attn_sink")


def pad_heads(model: torch.nn.Module, ranks: int) -> int:
    """Let each attention layer pad as one of `ranks`, and return the heads that it then has."""
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    layers: list[Any] = [each for each in model.modules() if isinstance(each, MqaAttentionBase)]
    for layer in layers:
        if hasattr(layer, "_kernel_num_heads"):
            # From 0.5.23 on, the size also makes the layer leave an all-reduce to the next one.
            for name in _PADDING_METHODS:
                setattr(layer, name, _as_one_of(ranks, layer, getattr(layer, name)))
        else:
            layer.attn_tp_size = ranks
    return len(layers[0]._local_attn_sink())


def _as_one_of(ranks: int, layer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        layer.attn_tp_size = ranks
        try:
            return method(*arguments)
        finally:
            layer.attn_tp_size = 1

    return call

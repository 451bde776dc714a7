"""Hy4's router, whose float32 product takes a tenth of a long prefill on the CUDA cores.

Its input is bfloat16, and a float32 weight is exactly the sum of three bfloat16 terms. So the
tensor cores can do the work without rounding either side. The terms are made anew in every call,
which takes no lasting memory and follows a weight update however it was made.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.dsa.attention.sinks import SINCE
from nsa_plugin.serving.dsa.costs import MIN_ROUTER_ROWS
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import wraps

_TERMS = 3
_FORWARD = wraps(
    "sglang.srt.models.deepseek_v2.MoEGate.forward",
    "hidden_states, ...",
    "In prefill, a float32 router's product runs on the tensor cores.",
    mirrored=True,
    since=SINCE,
    differs_before=True,
)


def router_logits(hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiply bfloat16 [rows, width] by float32 [experts, width], for float32 [rows, experts]."""
    high, middle, low = terms = hidden.new_empty(_TERMS, *weights.shape)
    rest = weights - high.copy_(weights)
    torch.sub(rest, middle.copy_(rest), out=low)
    products = torch.mm(hidden, terms.flatten(0, 1).T, out_dtype=torch.float32)
    return products.unflatten(1, (_TERMS, -1)).sum(1)


class Float32Router(Feature[DsaModel]):
    name, switch, seams = "the float32 router on the tensor cores", "prefill", (_FORWARD,)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return bool(getattr(launch.config, "router_fp32", False))

    def install(self) -> None:
        for module in self.model.modules:
            if isinstance(module, _FORWARD.owner):
                changes.wrap_on(module, _FORWARD, partial(_forward, module))


def _forward(
    router: Any,
    stock: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    fits = (hidden_states.dtype, router.weight.dtype) == (torch.bfloat16, torch.float32)
    if not fits or len(hidden_states) < MIN_ROUTER_ROWS:
        return stock(hidden_states, *args, **kwargs)
    return router_logits(hidden_states, router.weight.detach())

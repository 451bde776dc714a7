"""Attention sinks, which Hy4 has: a learned logit for each head joins the softmax's denominator.

Stock has them only in FlashMLA's prefill kernel, and raises if one meets any other kernel's name.
So where a kernel of ours attends, our backend keeps the sinks from stock and passes them on itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND, LAYER, has_sinks
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.stock.seam import calls, overrides, writes

SINCE = "1.0.1"
KEYWORD = "attn_sink"
"""Stock's backend and its FlashMLA method take a layer's sinks under this name."""
_FORM: dict[str, Any] = {"since": SINCE, "differs_before": True}
PARAMETER = writes(
    f"{LAYER}.learnable_sink_param",
    "A layer's sinks are hidden while stock says whether a prefill graph may defer absorbing.",
    **_FORM,
)
_FORWARDS = tuple(
    overrides(
        f"{BACKEND}.{name}",
        "q, k, v, layer, forward_batch, save_kv_cache, q_rope, k_rope, topk_indices, "
        f"cos_sin_cache, is_neox, llama_4_scaling, {KEYWORD}, ...",
        "Sinks go to our kernels, and not to stock's.",
        **_FORM,
    )
    for name in ("forward_decode", "forward_extend")
)


class _Sinks(Feature[DsaModel]):
    """It only declares the seams that our attention also needs where a model has sinks."""

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return has_sinks(launch.model_config)


class DecodeSinks(_Sinks):
    name, switch, seams = "attention sinks in decode", "decode", _FORWARDS


class PrefillSinks(_Sinks):
    name, switch = "attention sinks in prefill", "prefill"
    seams = (
        *_FORWARDS,
        PARAMETER,
        calls(
            f"{BACKEND}._forward_flashmla_sparse",
            f"q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length, {KEYWORD}",
            "In split attention it gets all ranks' sinks.",
            **_FORM,
        ),
    )


def as_keyword(sinks: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """Return the keyword for stock's methods. Older releases have none, and no sinks either."""
    return {} if sinks is None else {KEYWORD: sinks}


def sinks_of(layer: Any) -> torch.Tensor | None:
    """Return the sinks of this rank's heads. They share the parameter's memory."""
    parameter = getattr(layer, "learnable_sink_param", None)
    return None if parameter is None else parameter.detach()


class SinksOfAllRanks:
    """Split attention has every rank's heads, but a rank loads only its own sinks.

    One collective fetches those of all layers. Doing that for each batch costs little, and follows
    a weight update however it was made.
    """

    def __init__(self, group: Group, layers: Sequence[Any], device: torch.device) -> None:
        self._group, self._layers = group, layers
        shape = (len(layers), group.size, layers[0].num_local_heads)
        # Stock keeps a padded copy for each address that it has seen, so these stay in place.
        self._sinks = torch.empty(shape, dtype=torch.float32, device=device)
        rows = zip(layers, self._sinks.flatten(1), strict=True)
        self.by_layer = {layer.layer_id: row for layer, row in rows}

    def gather(self) -> None:
        """Every rank of the group must call this."""
        layers, ranks, heads = self._sinks.shape
        device = self._sinks.device
        own = torch.stack([layer.learnable_sink_param.data.to(device) for layer in self._layers])
        whole = own.new_empty(ranks * layers, heads)
        self._group.all_gather(whole, own)
        self._sinks.copy_(whole.view(ranks, layers, heads).transpose(0, 1))

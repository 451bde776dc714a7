"""What the features know of one loaded DeepSeek-V4 or V4.1, the target or the draft."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from nsa_plugin.serving.model import Model
from nsa_plugin.serving.v4 import stock


class V4Model(Model):
    @cached_property
    def layers(self) -> list[Any]:
        return [each for each in self.modules if isinstance(each, stock.LAYER_CLASS.get())]

    @cached_property
    def indexers(self) -> list[Any]:
        return [each for each in self.modules if isinstance(each, stock.INDEXER_CLASS.get())]

    @cached_property
    def attending_layers(self) -> list[int]:
        return [layer.layer_id for layer in self.layers]

    @cached_property
    def selecting_layers(self) -> list[int]:
        return [indexer.layer_id for indexer in self.indexers]

    @cached_property
    def sinks(self) -> dict[int, torch.Tensor]:
        return dict(pair for module in self.modules for pair in _own_sinks(module))

    @cached_property
    def heads(self) -> int:
        """One rank's, before stock pads them."""
        return self.layers[0].tp_q_head_num

    @cached_property
    def top_k(self) -> int:
        return self.runner.model_config.hf_text_config.index_topk

    def obstacle(self) -> str | None:
        if obstacle := super().obstacle():
            return obstacle
        pool = self.backend.token_to_kv_pool
        layout = getattr(getattr(pool, "kv_layout", None), "value", "v4")
        if layout != "v4" or getattr(pool, "uniform_fp8", False):
            return "the cache does not have V4's layout"
        return None if self.layers else "the model has no attention layer"


class V41Model(V4Model):
    @cached_property
    def indexed_layers(self) -> list[Any]:
        """Those that have an indexer. Here it does not know its layer's number or ratio."""
        layer_class = stock.ATTENTION_LAYER_CLASS.get()
        layers = (each for each in self.modules if isinstance(each, layer_class))
        return [layer for layer in layers if layer.indexer is not None]

    @cached_property
    def indexers(self) -> list[Any]:
        return [layer.indexer for layer in self.indexed_layers]

    @cached_property
    def selecting_layers(self) -> list[int]:
        return [layer.layer_id for layer in self.indexed_layers]


def _own_sinks(owner: Any) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield a layer's number, and a view of this rank's sinks, which follows a weight update.

    Stock attends with a padded copy. SGLang 0.5.17 never refreshes that, and later releases refresh
    the target's but not the draft's.
    """
    for layer in owner.children():
        if isinstance(layer, stock.LAYER_CLASS.get()) and hasattr(owner, "attn_sink"):
            shares = owner.attn_sink.data.view(-1, layer.tp_q_head_num)
            yield layer.layer_id, shares[owner.attn_tp_rank]

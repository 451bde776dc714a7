"""In V4.1's prefill graphs, queries and attention's result have only a rank's own heads.

Stock pads both to 64 heads for FlashMLA, and every graph keeps padded queries of its own. That is
64 KiB a token in each graph, and would leave no room for the graph of a whole chunk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs, capturing_feature
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.stock import MODEL_MODULE, V41_FORM

_QUERY_BUFFER = wraps(
    f"{MODEL_MODULE}.MqaAttentionBase._zero_padded_q",
    "x, kernel_num_heads, attn_backend",
    "In a prefill graph, V4.1's queries get no padded heads, so its result has none either.",
    mirrored=True,
    **V41_FORM,
)


class OwnHeadsInGraphs(Feature[V41Model]):
    """Only our kernels attend in those graphs, and they never read the padding."""

    name, switch = "unpadded heads in prefill graphs", "prefill"
    needs, seams = (AttentionInGraphs,), (_QUERY_BUFFER,)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def install(self) -> None:
        changes.wrap(_QUERY_BUFFER, _query_buffer)

    def reports(self) -> list[Report]:
        attention = self.model.get(AttentionInGraphs)
        return super().reports() if attention and attention.was_captured else []


def _query_buffer(
    stock_buffer: Callable[..., torch.Tensor], layer: Any, x: torch.Tensor, *others: Any
) -> torch.Tensor:
    if context.IN_BREAKABLE_GRAPH() and capturing_feature(OwnHeadsInGraphs)[1]:
        return x.new_empty(len(x), layer.n_local_heads, layer.head_dim)
    return stock_buffer(layer, x, *others)

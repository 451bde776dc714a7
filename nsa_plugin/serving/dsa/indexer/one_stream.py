"""GLM's index queries and keys on one stream in prefill.

Stock prepares them on two, which pays in decode graphs. A prefill that has no graph waits for the
host, and there each change of stream only adds to the host's work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nsa_plugin.serving.dsa.indexer import projections
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, INDEXER_CLASS
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import is_prefill
from nsa_plugin.serving.stock.seam import wraps

_PREPARE = wraps(
    f"{INDEXER}._fused_q_prepare_and_store",
    "x, q_lora, positions, forward_batch, layer_id, act_quant, num_tokens, enable_dual_stream",
    "In prefill, GLM's index queries and keys stay on one stream.",
)


class OneStreamInPrefill(Feature[DsaModel]):
    name, switch = "the indexer on one stream in prefill", "indexer"
    seams = (_PREPARE, INDEXER_CLASS, projections.IS_FUSED)

    def applies(self) -> bool:
        return projections.is_fused_by_stock(self.model)

    def install(self) -> None:
        for indexer in self.model.indexers:
            changes.wrap_on(indexer, _PREPARE, _prepare)


def _prepare(stock_prepare: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    forward_batch = args[3] if len(args) > 3 else kwargs["forward_batch"]
    if is_prefill(forward_batch.forward_mode):
        kwargs["enable_dual_stream"] = False
    return stock_prepare(*args, **kwargs)

"""Which kernels serve a prefill of V4 or V4.1. That is decided once, from lengths on the host."""

from __future__ import annotations

from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.attention import WindowPrefill
from nsa_plugin.serving.v4.batch import Route, V4Batch
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.indexer.split import SplitIndexer
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.v41_indexer.split import Fp4Split


def route_prefill(model: V4Model, batch: V4Batch, forward_batch: ForwardBatch) -> None:
    if not model.get(WindowPrefill):
        return
    heads, top_k = model.heads, model.top_k
    selecting = {r for r in (1, 2, 4) if costs.union_wins(heads, batch.longest // r, top_k)}
    topk, split = model.get(PrefillSelection), model.get(SplitIndexer)
    batch.route = Route(
        union_ratios=frozenset(() if model.deterministic else {0, 128} | selecting),
        needs_scores=batch.longest // costs.INDEXED_RATIO > top_k,
        exact_topk=topk is not None and topk.serves(batch, model.backend),
    )
    if split and batch.route.needs_scores:
        split.route(batch, forward_batch)
    if fp4_split := model.get(Fp4Split):
        fp4_split.route(batch, forward_batch)

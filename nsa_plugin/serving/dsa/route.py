"""Which kernels serve a batch. That is decided once, from lengths that the host knows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.in_graphs import AttentionInGraphs
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
from nsa_plugin.serving.dsa.attention.parts import AttentionInParts
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.batch import DsaBatch, Route
from nsa_plugin.serving.dsa.costs import Attention, SplitWait
from nsa_plugin.serving.dsa.indexer.pooled import SplitPooledIndexer
from nsa_plugin.serving.dsa.indexer.split import SplitIndexer
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode, TopkPrefill
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.protocols import ForwardBatch


def route_decode(model: DsaModel, batch: DsaBatch) -> None:
    topk = model.get(TopkDecode)
    is_exact = topk is not None and topk.serves(len(batch.metadata.dsa_seqlens_expanded))
    attention = _gathering(model) if model.get(GatheredDecode) else Attention.STOCK
    batch.route = Route(attention, is_exact)


def route_prefill(
    model: DsaModel, backend: Any, batch: DsaBatch, forward_batch: ForwardBatch
) -> None:
    is_plain = forward_batch.forward_mode.is_extend_without_speculative() and batch.rows > 0
    masked, topk = model.get(MaskedPrefill), model.get(TopkPrefill)
    others, lengths = [], model.lengths(batch)
    if is_plain and masked and masked.can_serve(batch, backend):
        others.append(Attention.MASKED)
    if is_plain and model.get(SplitAttention) and not _waits_for_host(model, batch):
        others.append(Attention.SPLIT)
        lengths = replace(lengths, split_wait=_split_wait(model, batch))

    attention = _gathering(model)
    if backend.use_mha:  # stock's dense form, for requests within top-k
        attention = Attention.STOCK
    elif others:
        attention = costs.fastest_attention(lengths, model.shape, model.ranks, others)
    if attention is Attention.GATHERED and not model.get(GatheredPrefill):
        attention = Attention.STOCK
    batch.route = Route(attention, exact_topk=topk is not None and topk.serves(batch, backend))
    split = model.get(SplitIndexer) or model.get(SplitPooledIndexer)
    if is_plain and split:
        split.route(batch, forward_batch)


def _waits_for_host(model: DsaModel, batch: DsaBatch) -> bool:
    is_eager = model.has_eager_layers or not context.in_prefill_graph()
    return is_eager and batch.rows <= costs.MAX_HOST_BOUND_ROWS


def _split_wait(model: DsaModel, batch: DsaBatch) -> SplitWait:
    if not context.in_prefill_graph():
        return SplitWait.NO_GRAPH
    in_graphs = model.get(AttentionInGraphs)
    is_short = (
        in_graphs and in_graphs.was_captured and batch.rows <= costs.MAX_UNMASKED_GRAPH_TOKENS
    )
    return SplitWait.SHORT_BREAK if is_short else SplitWait.GRAPH


def _gathering(model: DsaModel) -> Attention:
    return Attention.PARTS if model.get(AttentionInParts) else Attention.GATHERED

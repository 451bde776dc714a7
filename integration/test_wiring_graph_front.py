"""The indexer in a breakable prefill graph: what is captured, and what each replay launches."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    breakable_cuda_graph,
)

from integration.served_fast import TOP_K, features, prefill_batch
from nsa_plugin import Mode
from nsa_plugin.serving.dsa import graph_front, seams

PADDED = 80


def with_an_indexer(calls):
    """Return a layer whose indexer is fused, as GLM's is, and notes its steps."""
    layer, indexer = torch.nn.Module(), stock.Indexer.__new__(stock.Indexer)
    torch.nn.Module.__init__(indexer)

    def front(x, q_lora, *_, **__):
        calls.append(("front", len(x)))
        return q_lora, x

    def select(_, batch, layer_id, queries, weights, metadata, result):
        calls.append(("scores", len(queries), len(weights)))
        result.fill_(7)

    vars(indexer).update(use_dsa_indexer_fusion=True, index_topk=TOP_K)
    indexer._fused_q_prepare_and_store, indexer._get_topk_ragged = front, select
    layer.indexer = indexer
    return layer


@pytest.fixture
def graph(start_fast, arena, monkeypatch):
    """Capture through SGLang's own pauses, with a recorder in place of the CUDA graph."""
    calls, pauses = [], []
    layer = with_an_indexer(calls)
    served = start_fast(attention_layer=layer, fast=["indexer"])
    backend, context = served.backends[Mode.DECODE], SimpleNamespace(dsa_indexers=[layer.indexer])
    monkeypatch.setattr(graph_front, "get_tc_piecewise_forward_context", lambda: context)
    monkeypatch.setattr(breakable_cuda_graph, "_weak_ref_if_tensor", lambda value: value)
    result = torch.empty(PADDED, TOP_K, dtype=torch.int32, device=arena.device)

    def prepare(new, total):
        context.forward_batch = prefill_batch(served, new, total)
        backend.init_forward_metadata(context.forward_batch)
        result.fill_(-1)

    def replay(new, total):
        prepare(new, total)
        calls.clear()
        (pause,) = pauses
        pause()

    recorder = SimpleNamespace(
        cuda_graph=SimpleNamespace(_break_fns=pauses),
        _barrier_fn=None,
        _end_current_segment=tuple,
        _begin_new_segment=tuple,
    )
    assert features()[seams.GRAPH_FRONT.name] == "no breakable one was captured"
    with forward_context(ForwardContext(backend)):
        prepare([PADDED], [PADDED])
        inputs = dict.fromkeys(("x", "q_lora", "positions"), result.new_zeros(PADDED))
        token = breakable_cuda_graph._current_capture_var.set(recorder)
        try:
            stock.bcg_dsa_indexer_prefill_split(layer_id=0, topk_result=result, **inputs)
        finally:
            breakable_cuda_graph._current_capture_var.reset(token)
        yield SimpleNamespace(**locals())


def test_the_front_is_captured_and_a_replay_scores_its_own_rows(graph):
    assert graph.calls[0] == ("front", PADDED) and features()[seams.GRAPH_FRONT.name] == ""
    graph.replay([9, 5], [300, 20])
    assert graph.calls == [("scores", 14, 14)]
    assert (graph.result[:14] == 7).all() and (graph.result[14:] == -1).all()


def test_requests_within_top_k_select_all_their_slots_without_scores(graph):
    graph.replay([2, 1], [TOP_K, 20])
    assert graph.calls == []
    for row, request, length in ((0, 1, TOP_K - 1), (1, 1, TOP_K), (2, 2, 20)):
        slots = graph.served.pool[request, :length].tolist()
        assert graph.result[row].tolist() == slots + [-1] * (TOP_K - length)
    assert (graph.result[3:] == -1).all()


def test_another_models_indexer_keeps_stocks_pause(graph):
    graph.context.dsa_indexers, passed = [with_an_indexer(graph.calls).indexer], {}
    graph_front.capture_front(passed.update, layer_id=0, topk_result=graph.result, x_s=None)
    assert passed.keys() == {"layer_id", "topk_result", "x_s"}


@pytest.mark.parametrize(
    ("flags", "reason"), [({"enable_dp_attention": True}, "pad"), ({"enable_lora": True}, "LoRA")]
)
def test_a_front_that_cannot_be_captured_is_named(flags, reason, start_fast):
    start_fast(attention_layer=with_an_indexer([]), sizes=(), fast=["indexer"], **flags)
    assert reason in features()[seams.GRAPH_FRONT.name]

"""The indexer in a breakable prefill graph: what is captured, and what each replay launches."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    breakable_cuda_graph,
)

from integration.wiring.served_fast import TOP_K, features, prefilling
from nsa_plugin import Mode
from nsa_plugin.serving.dsa.indexer import in_graphs
from nsa_plugin.serving.stock import flags

PADDED, NAME = 80, "the indexer's projections in prefill graphs"


@contextlib.contextmanager
def recording(breaks, monkeypatch):
    """Capture through SGLang's own breaks, with a recorder in place of the CUDA graph."""
    recorder = object.__new__(breakable_cuda_graph.BreakableCUDAGraphCapture)
    vars(recorder).update(
        cuda_graph=SimpleNamespace(_break_fns=breaks),
        _barrier_fn=None,
        _end_current_segment=tuple,
        _begin_new_segment=tuple,
    )
    monkeypatch.setattr(breakable_cuda_graph, "_weak_ref_if_tensor", lambda value: value)
    token = breakable_cuda_graph._current_capture_var.set(recorder)
    try:
        yield
    finally:
        breakable_cuda_graph._current_capture_var.reset(token)


@pytest.fixture
def graph(start_fast, scoring, route, arena, monkeypatch):
    route("gathered")
    served, projected, breaks = start_fast(fast=["indexer"]), [], []
    indexer, context = scoring(served), SimpleNamespace(dsa_indexers=[served.layer.indexer])
    prepared = indexer.inputs(PADDED)

    def project(x, *_, **__):
        projected.append(len(x))
        return prepared

    served.layer.indexer._fused_q_prepare_and_store = project
    monkeypatch.setattr(piecewise, "get_tc_piecewise_forward_context", lambda: context)
    result = torch.empty(PADDED, TOP_K, dtype=torch.int32, device=arena.device)

    def replay(new, total):
        (graph_break,) = breaks
        result.fill_(-1)
        indexer.slices.clear()
        with prefilling(served, new, total) as (_, context.forward_batch):
            graph_break()

    assert features()[NAME] == "no prefill graph was captured"
    inputs = dict.fromkeys(("x", "q_lora", "positions"), result.new_zeros(PADDED))
    with prefilling(served, [5], [5]) as (_, context.forward_batch), recording(breaks, monkeypatch):
        stock.bcg_dsa_indexer_prefill_split(layer_id=0, topk_result=result, **inputs)
    return SimpleNamespace(**locals())


def test_the_projections_are_captured_and_a_replay_scores_its_own_rows(graph):
    graph.replay([9, 5], [300, 20])
    assert graph.projected == [PADDED] and features()[NAME] == ""
    assert graph.indexer.slices == [14]
    expected = graph.indexer.expected(graph.context.forward_batch, *graph.prepared)
    assert torch.equal(graph.result[:14], expected) and (graph.result[14:] == -1).all()


def test_requests_within_top_k_select_all_their_slots_without_scores(graph):
    graph.replay([2, 1], [TOP_K, 20])
    assert graph.indexer.slices == []
    for row, request, length in ((0, 1, TOP_K - 1), (1, 1, TOP_K), (2, 2, 20)):
        slots = graph.served.pool[request, :length].tolist()
        assert graph.result[row].tolist() == slots + [-1] * (TOP_K - length)
    assert (graph.result[3:] == -1).all()


@pytest.mark.parametrize("cause", ["a backend of stock's", "an input that we do not know"])
def test_otherwise_stocks_break_is_kept(cause, graph):
    call, passed = {"layer_id": 0, "topk_result": graph.result, **graph.inputs}, {}
    backend = graph.served.backends[Mode.DECODE]
    if "backend" in cause:
        backend = object()
    else:
        call["x_s"] = graph.result
    with forward_context(ForwardContext(backend)):
        in_graphs._capture_projections(passed.update, **call)
    assert passed.keys() == call.keys() and graph.projected == [PADDED]


def test_data_parallel_ranks_keep_stocks_break(start_fast, monkeypatch):
    monkeypatch.setattr(flags, "attention_dp_size", lambda _: 2)
    start_fast(sizes=(), fast=["indexer"])
    assert "pad" in features()[NAME]

"""Stock's real `_get_topk_ragged`, with our top-k behind it."""

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock

from integration.wiring.served_fast import TOP_K, counted, features, prefilling
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa.indexer.topk import TopkPrefill

NEW, TOTAL = [1, 7, 11], [300, 7, 75]


@pytest.mark.parametrize(("budget", "slices"), [(2**30, [19]), (8 * 382 * 4, [8, 8, 3])])
@pytest.mark.parametrize("form", ["gathered", "masked"])
def test_the_selection_is_exact_however_stock_slices_it(
    form, budget, slices, start_fast, scoring, route
):
    route(form)
    served = start_fast()
    indexer = scoring(served, budget)
    inputs = indexer.inputs(20)  # with a row of padding
    with prefilling(served, NEW, TOTAL) as (backend, batch):
        picked = indexer.select(backend, batch, *inputs)
    assert torch.equal(picked[:19], indexer.expected(batch, *inputs, as_slots=form == "gathered"))
    assert picked[19].tolist() == [-1] * TOP_K
    assert indexer.slices == slices
    assert served.verifier.verified_calls == {"top-k": len(slices)}
    assert counted()["top-k exact"] == 1


@pytest.mark.parametrize(
    ("new", "groups"), [([2, 6, 12], [10, 2]), ([1, 7, 12], [20, 1]), ([2, 6, 11], [19, 1])]
)
@pytest.mark.parametrize("form", ["gathered", "masked"])
def test_few_rows_are_scored_in_their_pages_and_in_pairs_of_one_request(
    form, new, groups, start_fast, scoring, route
):
    route(form, few_rows=True)
    indexer, rows = scoring(served := start_fast()), sum(new)
    inputs = indexer.inputs(21)
    with prefilling(served, new, TOTAL) as (backend, batch):
        picked = indexer.select(backend, batch, *inputs)
    assert torch.equal(picked[:rows], indexer.expected(batch, *inputs, as_slots=form == "gathered"))
    assert picked[rows:].unique().tolist() == [-1]
    assert (indexer.paged.groups, indexer.slices) == ([groups], [])
    assert counted()["scores paged"] == 1


def test_few_rows_in_a_graph_may_have_padding_in_their_weights_alone(start_fast, scoring, route):
    """Stock's break passes them so where the indexer's projections are not fused."""
    route("gathered", few_rows=True)
    indexer, rows = scoring(served := start_fast()), sum(NEW)
    queries, weights = indexer.inputs(24)
    picked = served.pool.new_full((24, TOP_K), -1)
    with prefilling(served, NEW, TOTAL) as (backend, batch):
        indexer.select(backend, batch, queries[:rows], weights, picked)
    assert torch.equal(picked[:rows], indexer.expected(batch, queries, weights))
    assert counted()["scores paged"] == 1


@pytest.mark.parametrize("verify", [False, True])
def test_long_rows_go_to_a_faster_top_k_of_stocks_unless_they_are_verified(
    verify, start_fast, route, monkeypatch
):
    route("gathered")
    monkeypatch.setattr(TopkPrefill, "max_tokens", 299)
    served = start_fast(verify=verify)
    leaves_them = "top-k in prefill past 299 tokens" in features()
    assert leaves_them == (not verify and hasattr(stock.Indexer, "_indexer_tp_split"))
    for total, is_stocks in ((299, False), (300, leaves_them)):
        with prefilling(served, [5], [total]):
            assert ("top-k stock" in counted()) == is_stocks


def test_scores_in_graphs_are_sized_by_the_memory_that_the_graphs_left(start_fast, monkeypatch):
    """In a graph stock looks only at --mem-fraction-static, unless it has an earlier answer."""
    gpu = type("Gpu", (), {"total_memory": 140 * 2**30})
    for module in (torch.cuda, torch.cpu):
        monkeypatch.setattr(module, "get_device_properties", lambda *_: gpu, raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (6 * 2**30, gpu.total_memory))
    monkeypatch.setattr(stock.Indexer, "_mqa_logits_budget_bytes", {})
    served = start_fast(mem_fraction_static=0.8)
    runtime.current.finish_start_up()
    monkeypatch.setattr(stock, "get_is_capture_mode", lambda: True)
    budget = served.layer.indexer._get_mqa_logits_budget_bytes(served.pool.device.index)
    assert 0 < budget <= 1.2 * 2**30

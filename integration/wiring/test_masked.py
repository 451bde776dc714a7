"""SGLang's real layer in prefill, eagerly and in a large graph's break, in either form."""

import pytest
import torch

from integration.wiring.prefill_layer import expect_attention, in_a_graph, run_layer
from integration.wiring.served_fast import (
    HIDDEN,
    features,
    prefilling,
    prepare,
    select_in_prefill,
)
from nsa_plugin import counters

IN_GRAPHS = "masked attention in prefill graphs"


@pytest.mark.parametrize(
    ("new", "total", "fp8"),
    [([70, 5], [70, 5], False), ([9, 5], [300, 70], False), ([9, 5], [300, 70], True)],
)
def test_an_eager_masked_batch_attends_to_its_selection(new, total, fp8, start_layer, route, arena):
    route("masked")
    served = start_layer(fp8=fp8)
    served.layer.kv_b_proj.forward = None  # with FP8 weights it would quantise the latent
    expect_attention(served, new, *run_layer(served, new, total, arena))
    assert counters.BATCHES.counts["attention", "masked"] == 1
    assert served.verifier.verified_calls["masked attention"] == 1


@pytest.mark.parametrize("form", ["masked", "gathered"])
def test_a_large_graph_takes_either_form(form, start_layer, route, arena, monkeypatch):
    route(form)
    served, new, total = start_layer(), [9, 5], [300, 70]
    assert "no prefill graph" in features()[IN_GRAPHS]
    with in_a_graph(served, monkeypatch) as context:
        run_layer(served, new, total, arena, context)  # the capture, which gets our break
        before = counters.BATCHES.counts
        expect_attention(served, new, *run_layer(served, new, total, arena, context))
    assert (counters.BATCHES.counts - before)["attention", form] == 1
    assert features()[IN_GRAPHS] == ""


def test_a_graph_that_absorbs_its_queries_is_never_masked(start_layer, route, arena, monkeypatch):
    route("masked")
    served = start_layer()
    layer, new, total = served.layer, [9, 5], [300, 70]
    layer.attn_mqa.forward = lambda q, *_, **__: q
    with in_a_graph(served, monkeypatch) as context:
        run_layer(served, new, total, arena, context)
        assert features()[IN_GRAPHS] == ""

        context.defers, hidden = False, arena.normal(14, HIDDEN).bfloat16().to(arena.device)
        route("gathered")
        with prefilling(served, new, total) as (_, batch):
            layer.forward_absorb_core(*prepare(layer, batch, hidden))
        assert "absorbs" in features()[IN_GRAPHS]

        route("masked")
        with prefilling(served, new, total) as (backend, batch):
            picked, positions = select_in_prefill(backend, batch, arena)
    slots = served.pool[[1] * 9 + [2] * 5].gather(1, positions.long())
    assert torch.equal(picked, slots), "a masked batch's selection would name rows of its keys"

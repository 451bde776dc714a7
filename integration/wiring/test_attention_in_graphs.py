"""SGLang's real layer in a small prefill graph, whose break has only attention's kernel."""

import pytest

from integration.wiring.prefill_layer import expect_attention, in_a_graph, run_layer
from integration.wiring.served_fast import counted, features
from nsa_plugin import Mode
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.stock import release

NAME = "prefill graphs that break only for attention's kernel"
NEW, TOTAL = [9, 5], [300, 70]


@pytest.fixture
def start_small(start_layer, route, monkeypatch):
    route("gathered")
    monkeypatch.setattr(costs, "MAX_UNMASKED_GRAPH_TOKENS", 64)
    return start_layer


@pytest.mark.sglang("0.5.23")
@pytest.mark.parametrize("fp8", [False, True])
def test_the_break_attends_without_stocks_backend(fp8, start_small, arena, monkeypatch):
    served = start_small(fp8=fp8)
    monkeypatch.setattr(type(served.backends[Mode.DECODE]), "forward_extend", None)
    assert "no prefill graph" in features()[NAME]
    with in_a_graph(served, monkeypatch) as context:
        expect_attention(served, NEW, *run_layer(served, NEW, TOTAL, arena, context))
    assert features()[NAME] == "" and counted()["attention gathered"] == 1
    assert served.verifier.verified_calls["gathered attention"] == 1


def test_older_releases_keep_stocks_break(start_small):
    start_small()
    assert ("needs SGLang 0.5.23" in features()[NAME]) == release.is_before("0.5.23")

"""SGLang's real layer in prefill, eagerly and in a large graph's break, in either form."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

from integration.wiring.served_fast import (
    HIDDEN,
    SCALE,
    features,
    prefilling,
    prepare,
    select_in_prefill,
)
from nsa_plugin import counters
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention
from nsa_plugin.serving.dsa import costs

HEADS, PADDING = 2, 3
IN_GRAPHS = "masked attention in prefill graphs"


@pytest.fixture
def start_layer(start_fast, monkeypatch):
    monkeypatch.setattr(costs, "MAX_STOCK_GRAPH_TOKENS", 8)
    monkeypatch.setattr(forward_mha, "_is_cuda", True)  # so that it uses the cache's methods

    def start_layer(**flags):
        served = start_fast(heads=HEADS, **flags)
        served.layer.o_proj.forward = lambda heads: (heads, None)
        served.layer.next_skip_topk = True
        return served

    return start_layer


@contextlib.contextmanager
def in_a_graph(served, monkeypatch):
    """Outside a capture, a graph break runs at once, as it does in every replay."""
    context = SimpleNamespace()
    monkeypatch.setattr(piecewise, "get_tc_piecewise_forward_context", lambda: context)
    # On a CPU stock does not leave the absorbing to the break, as it does in a GPU's graphs.
    defers = served.layer._can_fuse_bmm_into_attention
    served.layer._can_fuse_bmm_into_attention = lambda batch: context.defers or defers(batch)
    context.defers = True
    with enable_breakable_cuda_graph():
        yield context


def run_layer(served, new, total, arena, context=None):
    """Return the layer's result, its queries, and the positions that were selected."""
    layer, hidden = served.layer, arena.normal(sum(new) + PADDING, HIDDEN).bfloat16()
    with prefilling(served, new, total, PADDING) as (backend, batch):
        if context:
            context.forward_batch = batch
        picked, positions = select_in_prefill(backend, batch, arena)
        picked = torch.nn.functional.pad(picked, (0, 0, 0, PADDING), value=-1)
        layer.indexer.forward = lambda **_: picked
        state = prepare(layer, batch, hidden.to(arena.device))
        q = torch.cat([state[9].q_nope_t.transpose(0, 1), state[0]], 2)
        stored = torch.cat([state[3], state[1]], 2)[: sum(new), 0]
        out, passed_on = layer.forward_absorb_core(*state)
    assert passed_on is picked and not out[sum(new) :].any()
    cached = attention.read_kv(served.runner.token_to_kv_pool.keys, batch.out_cache_loc[: sum(new)])
    expect_close("the new tokens' rows", cached, stored.double(), 0.04)
    return out, q, positions


def expect_attention(served, new, out, q, positions):
    weight = served.layer.kv_b_proj.weight.double().unflatten(0, (HEADS, -1))
    for row in (0, new[0] - 1, sum(new) - 1):
        slots = served.pool[1 + (row >= new[0]), positions[row][positions[row] >= 0]]
        latent, k_rope = attention.read_kv(served.runner.token_to_kv_pool.keys, slots).split(512, 1)
        k_nope, v = (latent @ weight.mT).split(128, 2)
        k = torch.cat([k_nope, k_rope.expand(HEADS, -1, -1)], 2)
        expected = (q[row, :, None].double() @ k.mT * SCALE).softmax(2) @ v
        expect_close(f"row {row}", out[row], expected.flatten(), 0.02)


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

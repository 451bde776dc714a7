"""SGLang's real layer in a prefill, and attention in float64 to judge it by."""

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
    prefilling,
    prepare,
    select_in_prefill,
)
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention
from nsa_plugin.serving.dsa import costs

HEADS, PADDING = 2, 3


@pytest.fixture
def start_layer(start_fast, monkeypatch):
    monkeypatch.setattr(costs, "MAX_UNMASKED_GRAPH_TOKENS", 8)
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

"""What a large prefill graph does while it pauses, on SGLang's layer with stand-in weights."""

import contextlib
import inspect
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from integration.served_fast import SCALE, features, layer, prefill_batch, select_in_prefill
from nsa_plugin import Mode, counters
from nsa_plugin.serving.dsa import prefill_graphs, routes, seams
from nsa_plugin.testing.arena import expect_close

HEADS, PADDED = 2, 100


@pytest.fixture
def model(start_fast, arena, monkeypatch):
    monkeypatch.setattr(prefill_graphs, "MOST_STOCK_GRAPH_TOKENS", 8)
    monkeypatch.setattr(
        forward_mha, "_is_cuda", True
    )  # so that it goes through the cache's methods
    weight = (arena.normal(HEADS, 256, 512) / 23).bfloat16().to(arena.device)
    attention = DeepseekV2AttentionMLA.__new__(DeepseekV2AttentionMLA)
    torch.nn.Module.__init__(attention)
    vars(attention).update(
        {"num_local_heads": HEADS, "kv_lora_rank": 512, "v_head_dim": 128},
        qk_head_dim=192,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        attn_mqa=layer(HEADS),
        w_kc=weight[:, :128],
        w_vc=weight[:, 128:].mT,
        kv_b_proj=lambda latent: (latent @ weight.flatten(0, 1).T, None),
        o_proj=lambda heads: (heads, None),
        next_skip_topk=True,
        current_attention_backend="dsa",
        forward_absorb_core=lambda *_: "stock's",
    )
    served = start_fast(attention_layer=attention, heads=HEADS)
    pool = served.runner.token_to_kv_pool

    def store(_, slots, latent, k_rope):
        pool.keys[getattr(slots, "loc", slots)] = torch.cat([latent, k_rope], 2)[:, 0]

    pool.set_mla_kv_buffer = store
    pool.get_mla_kv_buffer = lambda _, slots, dtype: pool.keys[slots, None].split(512, 2)
    return SimpleNamespace(layer=attention, served=served, weight=weight, keys=pool.keys)


@contextlib.contextmanager
def in_graph(model, new, total, monkeypatch):
    served, backend = model.served, model.served.backends[Mode.DECODE]
    batch = prefill_batch(served, new, total)
    backend.init_forward_metadata(batch)  # the first capture's, before any layer has paused
    ends = enumerate(zip(new, total, strict=True), 1)
    slots = torch.cat([served.pool[row, end - count : end] for row, (count, end) in ends])
    batch.out_cache_loc = torch.nn.functional.pad(slots.long(), (0, PADDED - len(slots)))
    batch.out_cache_loc_is_physical = True
    context = SimpleNamespace(forward_batch=batch)
    monkeypatch.setattr(prefill_graphs, "get_tc_piecewise_forward_context", lambda: context)
    with enable_breakable_cuda_graph(), forward_context(ForwardContext(backend)):
        yield backend, batch


def attend(model, backend, batch, arena, **changes):
    """Return the layer's result, its queries and keys, and the positions that were selected."""
    backend.init_forward_metadata(batch)
    picked, positions, _ = select_in_prefill(backend, batch, arena)
    picked = torch.nn.functional.pad(picked, (0, 0, 0, PADDED - len(picked)), value=-1)
    q, keys = (
        arena.normal(PADDED, *s).bfloat16().to(arena.device) for s in ([HEADS, 192], [1, 576])
    )
    projection = torch.cat([q[..., :128], 0 * q[..., 128:]], 2)  # RoPE's result is elsewhere
    plan = model.layer._make_mla_bmm_fusion_plan(projection, projection[..., :128])
    last = {"rescaling": None, "plan": plan} | changes
    state = (q[..., 128:], keys[..., 512:], None, keys[..., :512], batch, None, None, picked)
    return model.layer.forward_absorb_core(*state, *last.values()), q, keys[:, 0], positions


@pytest.mark.parametrize("form", ["masked", "gathered"])
@pytest.mark.parametrize(("new", "total"), [([70, 5], [70, 5]), ([9, 5], [300, 70])])
def test_either_form_attends_to_the_selection(form, new, total, model, arena, monkeypatch):
    monkeypatch.setattr(routes, "masked_wins", lambda *_: form == "masked")
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "64")
    assert "no breakable one" in features()[seams.MASKED_IN_GRAPHS]
    with in_graph(model, new, total, monkeypatch) as (backend, batch):
        attend(model, backend, batch, arena)
        before = counters.BATCHES.counts
        (out, passed_on), q, keys, positions = attend(model, backend, batch, arena)
    assert (counters.BATCHES.counts - before)["attention", form] == 1
    assert features()[seams.MASKED_IN_GRAPHS] == "" and len(passed_on) == PADDED
    assert not backend.is_masked(model.served.batch(Mode.DECODE, [9], 1).forward_mode)

    tokens = sum(new)
    assert torch.equal(model.keys[batch.out_cache_loc[:tokens]], keys[:tokens])
    assert not out[tokens:].any()
    for row in (0, new[0] - 1, tokens - 1):
        slots = model.served.pool[1 + (row >= new[0]), positions[row][positions[row] >= 0]]
        latent, k_rope = model.keys[slots].double().split(512, 1)
        k_nope, v = (latent @ model.weight.double().mT).split(128, 2)
        k = torch.cat([k_nope, k_rope.expand(HEADS, -1, -1)], 2)
        expected = (q[row, :, None].double() @ k.mT * SCALE).softmax(2) @ v
        expect_close(f"row {row}", out[row], expected.flatten(), 0.02)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"plan": None}, "absorbs"), ({"rescaling": 2}, "rescales"), ({"gate": 1}, "gates")],
)
def test_a_layer_that_cannot_pause_is_stocks_and_never_masked(
    changes, reason, model, arena, monkeypatch
):
    monkeypatch.setattr(routes, "masked_wins", lambda *_: True)
    with in_graph(model, [9], [2500], monkeypatch) as (backend, batch):
        attend(model, backend, batch, arena)
        assert attend(model, backend, batch, arena, **changes)[0] == "stock's"
        backend.init_forward_metadata(batch)
    assert not backend.is_masked(batch.forward_mode)
    assert reason in features()[seams.MASKED_IN_GRAPHS]


def test_stock_passes_its_state_in_the_order_that_we_unpack():
    names = list(inspect.signature(DeepseekV2AttentionMLA.forward_absorb_core).parameters)[1:]
    assert names[:5] == ["q_pe", "k_pe", "q_nope_out", "k_nope", "forward_batch"]
    assert names[7:10] == ["topk_indices", "llama_4_scaling", "fusion_plan"]
    assert all(name.endswith("gate") for name in names[10:])

"""Hy4's sinks and gate, and GigaChat4's gate, on SGLang's real layer in each form of attention."""

from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha, forward_mla

from integration.wiring.served_fast import (
    HIDDEN,
    SCALE,
    TOP_K,
    attention_layer,
    counted,
    features,
    prefilling,
    prepare,
    select_in_prefill,
)
from nsa_plugin import Mode, VerificationError
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.attention import gathered
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.ranks.imitation import LocalCopies

pytestmark = pytest.mark.sglang("1.0.1")
HEADS, SINKS = 2, (3.0, 5.5)
NEW, TOTAL = [9, 5], [300, 70]


def as_hy4(runner, architecture="HYV4ForCausalLM"):
    vars(runner.model_config.hf_config).update(
        architectures=[architecture], learnable_sink=True, gated_mla=True
    )
    with_sinks_and_a_gate(runner.model.attention)


def with_sinks_and_a_gate(layer):
    from sglang.srt.models.hunyuan_v4 import HYV4Attention

    weight = layer.kv_b_proj.weight
    layer.__class__, layer._gate_backend = HYV4Attention, "eager"
    layer.learnable_sink_param = torch.nn.Parameter(weight.new_tensor(SINKS, dtype=torch.float32))
    layer.linear_gate = lambda hidden: (hidden.repeat(1, HEADS), None)
    layer.o_proj.forward = lambda heads: (heads, None)


@pytest.fixture
def start_hy4(start_fast, monkeypatch):
    monkeypatch.setattr(forward_mha, "_is_cuda", True)  # so that it uses the cache's methods
    return partial(start_fast, heads=HEADS, edit=as_hy4)


def decode(served, arena):
    """Return the result for one row, and the inputs as the reference takes them."""
    layer = served.layer
    served.refresh(Mode.DECODE, [500], 4)
    q = arena.normal(1, HEADS, 576).bfloat16().to(arena.device)
    slots, (q_nope, q_rope) = (arena.permutation(TOP_K)[None] + 64).to(q.device), q.split(512, 2)
    named = {"q_rope": q_rope, "topk_indices": slots, "attn_sink": layer.learnable_sink_param}
    batch = served.batch(Mode.DECODE, [500], 4)
    forward = served.backends[Mode.DECODE].forward_decode
    out = forward(q_nope, None, None, layer.attn_mqa, batch, **named)
    return out, (q_nope, q_rope, served.runner.token_to_kv_pool.keys, slots, SCALE)


def test_decode_attends_with_the_layers_sinks(start_hy4, arena):
    served = start_hy4()
    out, inputs = decode(served, arena)
    expected = attention.sparse_mla_attention(*inputs, sinks=out.new_tensor(SINKS))
    expect_close("out", out, expected, 5e-3)
    assert served.verifier.verified_calls == {"gathered attention": 1}


def test_the_verifier_notices_a_kernel_that_drops_them(start_hy4, arena, monkeypatch):
    def without_sinks(*inputs, **_):
        return attention.sparse_mla_attention(*inputs).bfloat16()

    monkeypatch.setattr(gathered, "sparse_mla_attention", without_sinks)
    with pytest.raises(VerificationError, match=r"layer 0 attention\[row 0"):
        decode(start_hy4(), arena)


def test_where_stock_attends_it_gets_them(start_hy4, arena, monkeypatch):
    served, given = start_hy4(fast=["prefill"]), []
    monkeypatch.setattr(f"{stock.MODULE}.concat_mla_absorb_q_general", lambda *_: None)
    monkeypatch.setattr(
        stock.BACKEND_CLASS.get(), "_forward_flashmla_sparse", lambda _, **call: given.append(call)
    )
    decode(served, arena)
    assert given[0]["attn_sink"] is served.layer.learnable_sink_param


def prefill_and_judge(served, arena, context=None, sinks=SINKS):
    """Run the layer from its input to its gated heads, and compare some rows with plain torch."""
    layer, hidden = served.layer, arena.normal(sum(NEW), HIDDEN).bfloat16().to(arena.device)
    with prefilling(served, NEW, TOTAL) as (backend, batch):
        if context:
            context.forward_batch = batch
        picked, positions = select_in_prefill(backend, batch, arena)
        layer.indexer.forward = lambda **_: picked
        layer._gate_input = hidden  # as GigaChat4's `forward` sets it
        state = prepare(layer, batch, hidden)
        q = torch.cat([state[9].q_nope_t.transpose(0, 1), state[0]], 2).double()
        out, _ = layer.forward_absorb_core(*state)
    weight = layer.kv_b_proj.weight.double().unflatten(0, (HEADS, -1))
    for row in (0, sum(NEW) - 1):
        slots = served.pool[1 + (row >= NEW[0]), positions[row]]
        latent, k_rope = attention.read_kv(served.runner.token_to_kv_pool.keys, slots).split(512, 1)
        k_nope, v = (latent @ weight.mT).split(128, 2)
        terms = (q[row, :, None] @ torch.cat([k_nope, k_rope.expand(HEADS, -1, -1)], 2).mT) * SCALE
        total = terms.exp().sum(2, keepdim=True) + q.new_tensor(sinks).exp()[:, None, None]
        expected = (terms.exp() / total @ v)[:, 0] * hidden[row].double().sigmoid()
        expect_close(f"row {row}", out[row].view(HEADS, -1), expected, 0.02)


def test_an_eager_masked_batch_has_sinks_and_the_gate(start_hy4, route, arena):
    route("masked")
    served = start_hy4()
    prefill_and_judge(served, arena)
    assert served.verifier.verified_calls["masked attention"] == 1


def as_gigachat4(runner):
    from sglang.srt.models.gigachat35 import GigaChat35AttentionMLA

    runner.model_config.hf_config.architectures = ["GigaChat4ForCausalLM"]
    layer = runner.model.attention
    layer.__class__, layer.gated_attention = GigaChat35AttentionMLA, True
    layer.attn_gate = lambda hidden: (hidden.repeat(1, HEADS), None)
    layer.o_proj.forward = lambda heads: (heads, None)
    layer.o_proj.register_forward_pre_hook(layer._o_proj_gate_hook)


def test_a_masked_batch_of_gigachat4_passes_the_hook_that_gates_it(start_hy4, route, arena):
    route("masked")
    served = start_hy4(edit=as_gigachat4)
    prefill_and_judge(served, arena, sinks=[-torch.inf] * HEADS)
    assert served.verifier.verified_calls["masked attention"] == 1


@pytest.mark.parametrize(
    ("form", "small_graph_tokens"), [("gathered", 64), ("gathered", 8), ("masked", 8)]
)
def test_each_break_of_a_graph_has_them(
    form, small_graph_tokens, start_hy4, route, arena, monkeypatch
):
    """Outside a capture, a graph break runs at once, as it does in every replay."""
    route(form)
    served, context = start_hy4(), SimpleNamespace()
    monkeypatch.setattr(costs, "MAX_UNMASKED_GRAPH_TOKENS", small_graph_tokens)
    monkeypatch.setattr(piecewise, "get_tc_piecewise_forward_context", lambda: context)
    for question in ("is_in_prefill_graph_scope", "is_graph_dsa_split_op_surface"):
        monkeypatch.setattr(forward_mla, question, lambda *_: True)  # as on a GPU
    with enable_breakable_cuda_graph():
        for _ in ("capture", "replay"):
            prefill_and_judge(served, arena, context)
    assert counted()[f"attention {form}"] >= 1
    is_small = features()["prefill graphs that break only for attention's kernel"] == ""
    assert is_small == (small_graph_tokens == 64)


def test_without_our_break_a_graph_keeps_stocks_way_with_sinks(start_hy4, monkeypatch):
    """Stock's own break for unabsorbed queries would drop them."""
    served = start_hy4(fast=["decode"])
    for question in ("is_in_prefill_graph_scope", "is_graph_dsa_split_op_surface"):
        monkeypatch.setattr(forward_mla, question, lambda *_: True)
    with enable_breakable_cuda_graph(), prefilling(served, NEW, TOTAL) as (_, batch):
        assert not served.layer._can_fuse_bmm_into_attention(batch)


class BesideLargerSinks(LocalCopies):
    """The other rank's sinks are ours and 10."""

    def _all_gather(self, whole, share):
        torch.cat([share, share + 10], out=whole)


@pytest.fixture
def flashmla_sinks(route, monkeypatch):
    """Split the rows with one more rank. Return the list of the sinks that FlashMLA gets."""
    given = []

    @wraps(stock.BACKEND_CLASS.get()._forward_flashmla_sparse)  # the seams read its parameters
    def flashmla(_, q_all, attn_sink, **__):
        given.append(attn_sink.tolist())
        return q_all[..., :512]

    route("split")
    monkeypatch.setattr(agreement, "attention_group", lambda: BesideLargerSinks(2))
    monkeypatch.setattr(BesideLargerSinks, "connect", lambda *_: None)
    monkeypatch.setattr(stock.BACKEND_CLASS.get(), "_forward_flashmla_sparse", flashmla)
    return given


@pytest.mark.parametrize(
    ("edit", "graph", "is_short", "form"),
    [
        (as_hy4, enable_breakable_cuda_graph, True, "split"),
        (as_hy4, nullcontext, True, "gathered"),
        (as_hy4, nullcontext, False, "split"),
        (as_gigachat4, enable_breakable_cuda_graph, True, "gathered"),
        (as_gigachat4, enable_breakable_cuda_graph, False, "split"),
    ],
)
def test_a_short_batch_is_split_only_where_the_graph_has_all_layers(
    edit, graph, is_short, form, start_hy4, flashmla_sinks, monkeypatch
):
    served = start_hy4(edit=edit, verify=False)
    monkeypatch.setattr(costs, "MAX_HOST_BOUND_ROWS", sum(NEW) if is_short else sum(NEW) - 1)
    with graph(), prefilling(served, NEW, TOTAL) as (backend, _):
        assert backend.batch.route.attention.value == form


def prefill(served, layers, arena):
    q = arena.normal(sum(NEW), HEADS, 576).bfloat16().to(arena.device)
    with prefilling(served, NEW, TOTAL) as (backend, batch):
        slots = (arena.permutation(sum(NEW) * TOP_K).view(-1, TOP_K) + 64).to(q.device)
        for layer in layers:
            named = {"topk_indices": slots, "attn_sink": layer.learnable_sink_param}
            q_nope, named["q_rope"] = q.split(512, 2)
            backend.forward_extend(q_nope, None, None, layer.attn_mqa, batch, **named)


def test_split_attention_has_all_ranks_sinks_as_they_are_now(start_hy4, flashmla_sinks, arena):
    served = start_hy4(verify=False)
    prefill(served, [served.layer], arena)
    served.layer.learnable_sink_param.data.copy_(torch.tensor([1, 2]))
    prefill(served, [served.layer], arena)
    assert flashmla_sinks == [[3, 5.5, 13, 15.5], [1, 2, 11, 12]]


@pytest.fixture
def start_hy4_flash(start_hy4, arena):
    """The first layer is of `kind`. The second selects, and has other sinks."""

    def as_hy4_flash(kind, runner):
        as_hy4(runner, "HYV4FlashForConditionalGeneration")
        kinds = [kind, "deepseek_sparse_attention"]
        heads = {"num_attention_heads": HEADS, "swa_num_attention_heads": HEADS}
        vars(runner.model_config.hf_config).update(layer_types=kinds, **heads)
        second = runner.model.second = attention_layer(runner, arena)
        with_sinks_and_a_gate(second)
        second.layer_id = 1
        second.learnable_sink_param.data += 100

    return lambda kind, **flags: start_hy4(edit=partial(as_hy4_flash, kind), **flags)


@pytest.mark.parametrize(
    ("kind", "form", "sinks"),
    [("sliding_attention", "gathered", []), ("deepseek_sparse_attention", "split", [3, 5.5])],
)
def test_hy4_flash_splits_only_the_layers_that_select(
    kind, form, sinks, start_hy4_flash, flashmla_sinks, arena
):
    served = start_hy4_flash(kind, verify=False)
    prefill(served, [served.layer], arena)
    assert [name for name in counted() if name.startswith("attention")] == [f"attention {form}"]
    assert [sink for own in flashmla_sinks for sink in own[:HEADS]] == sinks

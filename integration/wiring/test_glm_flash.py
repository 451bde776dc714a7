"""GLM-5.3-Flash: our attention under stock's pooled metadata, behind the hybrid backend."""

import json
from functools import partial

import pytest
import torch
from packaging.version import Version
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention import dsa_backend as stock
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from integration.wiring.served import is_ours
from integration.wiring.served_fast import HIDDEN, counted, features, prepare
from integration.wiring.served_flash import (
    COLUMNS,
    LAYER,
    SCALE,
    prefilling_flash,
    select_pooled,
    selected_positions,
    slots_of,
)
from integration.wiring.test_masked import in_a_graph
from nsa_plugin import Mode, VerificationError, counters
from nsa_plugin.bench import rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.models import BUILT_IN
from nsa_plugin.check.arena import expect_close
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention import gathered
from nsa_plugin.serving.stock import release
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.verify.attention import compare_gathered
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.copies import Copier
from nsa_plugin.verify.report import Place

pytestmark = pytest.mark.sglang("0.5.22")
HEADS, PADDING = 2, 3
TILELANG = {"dsa_prefill_backend": "tilelang", "dsa_decode_backend": "tilelang"}
"""SGLang's cookbook names these kernels."""


def run_layer(served, new, total, arena, context=None):
    """Return the layer's heads, and multi-head attention on the positions that were selected."""
    layer, hidden = served.layer, arena.normal(sum(new) + PADDING, HIDDEN).bfloat16()
    layer.o_proj.forward = lambda heads: (heads, None)
    layer.next_skip_topk = None
    padding = PADDING if context else 0
    with prefilling_flash(served, new, total, padding) as batch:
        if context:
            context.forward_batch = batch
        picked, positions = select_pooled(served, batch, arena, padding)
        layer.indexer.forward = lambda **_: picked
        hidden = hidden[: len(picked)].to(arena.device)
        state = prepare(layer, batch, hidden)
        out = layer.forward_absorb_core(*state)
    keys = served.runner.token_to_kv_pool.keys
    assert torch.equal(keys[batch.out_cache_loc[: sum(new)]], state[3][: sum(new), 0])
    assert not out[sum(new) :].any()

    q_latent = layer.q_a_layernorm(layer.fused_qkv_a_proj_with_mqa(hidden)[0][:, :128])
    q = layer.q_b_proj(q_latent)[0].view(-1, HEADS, 1, 256).double()
    weight, expected = layer.kv_b_proj.weight.double().unflatten(0, (HEADS, -1)), []
    for row, slots in enumerate(slots_of(served, new, positions)):
        k, v = (keys[slots[slots >= 0]].double() @ weight.mT).split(256, 2)
        expected.append(((q[row] @ k.mT * SCALE).softmax(2) @ v).flatten())
    return out[: sum(new)], torch.stack(expected)


@pytest.mark.parametrize(
    ("form", "new", "total"),
    [
        ("masked", [70, 5], [70, 5]),
        ("masked", [9, 5], [300, 70]),
        ("gathered", [9, 5], [300, 5]),
    ],
)
def test_an_eager_prefill_attends_to_its_groups_and_its_open_one(
    form, new, total, start_flash, route, arena
):
    route(form)
    served = start_flash(**TILELANG)
    served.layer.attn_mqa.forward = partial(through_the_hybrid, served)
    expect_close("the heads", *run_layer(served, new, total, arena), 0.02)
    assert counted() == {f"attention {form}": 1, "metadata stock": 1, "top-k stock": 1}
    assert served.verifier.verified_calls[f"{form} attention"] == 1


def through_the_hybrid(served, q, k, v, batch, **named):
    """`RadixAttention` would ask for more of a batch than these tests' batches have."""
    return served.hybrid.forward(q, k, v, served.layer.attn_mqa, batch, **named)


@pytest.mark.parametrize("form", ["masked", "gathered"])
def test_a_large_graph_takes_either_form(form, start_flash, route, arena, monkeypatch):
    route(form)
    monkeypatch.setattr(costs, "MAX_UNMASKED_GRAPH_TOKENS", 8)
    served, new, total = start_flash(), [9, 5], [300, 70]
    with in_a_graph(served, monkeypatch) as context:
        run_layer(served, new, total, arena, context)  # the capture, which gets our break
        before = counters.BATCHES.counts
        expect_close("the heads", *run_layer(served, new, total, arena, context), 0.02)
    assert (counters.BATCHES.counts - before)["attention", form] == 1


def attend_after_replay(served, mode, backend, arena):
    """Return a decode graph's attention on each row's newest tokens, and the expected result."""
    batch = served.batch(mode, [6, 70], None)
    with forward_context(ForwardContext(served.hybrid)):
        served.backends[mode].init_forward_metadata_out_graph(batch)
        lengths = backend.forward_metadata.dsa_seqlens_expanded.tolist()
        newest = torch.arange(99, device=arena.device)
        positions = torch.stack([selected_positions(newest, length) for length in lengths])
        slots = served.pool[1, positions].where(positions >= 0, -1)
        q = arena.normal(len(lengths), HEADS, 512).bfloat16().to(arena.device)
        forward = backend.forward_decode if mode is Mode.DECODE else backend.forward_extend
        named = {"q_rope": q[..., :0], "topk_indices": slots}
        out = forward(q, None, None, served.layer.attn_mqa, batch, **named)
    keys = served.runner.token_to_kv_pool.keys[slots].double()
    scores = (q.double() @ keys.mT * SCALE).masked_fill(slots[:, None] < 0, -torch.inf)
    return out, scores.softmax(2) @ keys


def test_every_backend_of_a_round_attends_with_our_kernel_on_stocks_metadata(start_flash, arena):
    served = start_flash(3, sizes=(2,), **TILELANG)
    assert type(served.backends[Mode.DECODE]) is stock.DeepseekSparseAttnMultiStepBackend
    for mode, owner in served.backends.items():
        for backend in steps_of(owner)[:2]:
            assert is_ours(backend)
            expect_close(mode.value, *attend_after_replay(served, mode, backend, arena), 5e-3)
            assert backend.forward_metadata.kpool_write_plan is not None
    assert served.verifier.verified_calls["gathered attention"] == 4


def test_the_verifier_finds_a_lost_token_of_the_open_group(start_flash, arena, monkeypatch):
    served, kernel = start_flash(sizes=(2,)), gathered.sparse_mla_attention

    def without_the_open_group(q_nope, q_rope, cache, slots, *args, **kwargs):
        return kernel(q_nope, q_rope, cache, slots[:, :-3], *args, **kwargs)

    monkeypatch.setattr(gathered, "sparse_mla_attention", without_the_open_group)
    with pytest.raises(VerificationError, match=rf"layer {LAYER} attention\[row 0"):
        attend_after_replay(served, Mode.DECODE, served.target, arena)


def test_a_graphs_copies_for_the_verifier_may_lack_rotary_channels(arena):
    q, cache = (arena.normal(*shape, 512).bfloat16().to(arena.device) for shape in ([8, 2], [200]))
    slots = (arena.permutation(COLUMNS) + 64).repeat(8, 1).to(arena.device)
    out = gathered.sparse_mla_attention(q, q[..., 512:], cache, slots, SCALE)
    out[2, 1] *= 2
    copies = Copier().copy("a graph", [each[::2] for each in (q, q[..., 512:], slots, out)])
    inputs = [copy.read() for copy in copies]
    with pytest.raises(VerificationError, match=r"row 1, column 1"):
        confirm(compare_gathered(Place("decode", 8), "attention", cache, SCALE, *inputs))


def test_the_log_names_what_stays_stocks(start_flash):
    start_flash(3)
    reasons = features()
    active = {name for name, reason in reasons.items() if not reason}
    assert active == {"masked prefill attention", "gathered prefill attention", "decode attention"}
    for name in ("all metadata", "top-k", "the indexer's projections"):
        assert "pool" in reasons[name]
    assert runtime.current.status()["verifier"] == "on"


def test_without_the_fast_path_the_kernels_stay_stocks(start_flash):
    served = start_flash(3, fast=(), **TILELANG)
    steps = [step for owner in served.backends.values() for step in steps_of(owner)]
    kernels = {(step.dsa_prefill_impl, step.dsa_decode_impl) for step in steps}
    assert kernels == {("tilelang", "tilelang")}
    assert all(features().values()), "nothing is active"
    assert features()["decode attention"] == "NSA_PLUGIN_FAST is off"


def test_an_earlier_release_keeps_its_attention(start_flash, monkeypatch):
    monkeypatch.setattr(release, "SGLANG", Version("0.5.21"))
    served = start_flash()
    assert "needs SGLang 0.5.22" in features()["decode attention"]
    assert served.target.dsa_decode_impl == "flashmla_sparse"


def test_an_fp8_cache_is_left_to_stock(start_flash):
    served = start_flash(fp8=True)
    assert features()["decode attention"] == "the cache has FP8 rows without a rotary part"
    assert served.target.dsa_decode_impl == "flashmla_kv"


def test_deterministic_inference_is_refused_with_the_flags(resolve):
    flags = "--attention-backend nsa_plugin --disable-radix-cache"
    resolve(flags, CONFIGS["glm-flash"])
    with pytest.raises(ValueError, match=r"cannot honour .* pooled index keys"):
        resolve(f"{flags} --enable-deterministic-inference", CONFIGS["glm-flash"])


def test_sglang_finds_11_sparse_layers_in_a_rank_of_bench(tmp_path):
    whole = BUILT_IN["glm-5.3-flash"]
    share = rank.split(family_of(whole).without_extras(whole), 8)
    (tmp_path / "config.json").write_text(json.dumps(share))
    model = ModelConfig(str(tmp_path))
    assert model.hf_text_config.full_attention_layer_ids == list(range(3, 45, 4))
    assert (model.num_attention_heads, model.qk_rope_head_dim, model.is_multimodal) == (8, 0, False)

"""The fast backend under SGLang's real methods."""

import operator
from functools import partial

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from integration.wiring.served_fast import (
    SCALE,
    TOP_K,
    counted,
    features,
    prefilling,
    select_in_prefill,
)
from nsa_plugin import Mode, VerificationError
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention, select
from nsa_plugin.serving import model, runtime
from nsa_plugin.serving.dsa.attention import gathered, parts
from nsa_plugin.serving.dsa.indexer import pairs
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.stock import seam


def queries(arena, rows, heads):
    q = arena.normal(rows, heads, 576).bfloat16().to(arena.device)
    return q[..., :512], q[..., 512:]


def attend(served, forward, batch, slots, arena, heads=16):
    """Attend with the same queries in every row, for a test that looks only at the route."""
    q_nope, q_rope = (q.expand(len(slots), -1, -1) for q in queries(arena, 1, heads))
    forward(q_nope, None, None, served.layer.attn_mqa, batch, q_rope=q_rope, topk_indices=slots)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("mode", Mode)
def test_every_decode_mode_attends_to_its_slots(mode, fp8, start_fast, arena):
    served = start_fast(3, fp8=fp8, sizes=(2,))
    served.refresh(mode, [500, 40])
    backend, batch = served.steps(mode)[0], served.batch(mode, [500, 40], 2)
    assert backend.forward_metadata.flashmla_metadata is None
    rows = 2 if mode is Mode.DECODE else 8
    slots = (arena.permutation(rows * TOP_K).view(rows, -1) + 64).to(arena.device)
    q_nope, q_rope = queries(arena, rows + 1, 16)  # with a row of data-parallel padding
    forward = backend.forward_decode if mode is Mode.DECODE else backend.forward_extend
    assert batch.forward_mode.name.startswith(mode.name)
    out = forward(
        q_nope, None, None, served.layer.attn_mqa, batch, q_rope=q_rope, topk_indices=slots
    )
    keys = served.runner.token_to_kv_pool.keys
    expected = attention.sparse_mla_attention(q_nope[:-1], q_rope[:-1], keys, slots, SCALE)
    expect_close("out", out[:-1], expected, 5e-3)
    assert not out[-1].any()
    assert served.verifier.verified_calls == {"gathered attention": 1}


def test_the_verifier_names_layer_row_and_head(start_fast, arena, monkeypatch):
    def wrong(*args, **kwargs):
        out = attention.sparse_mla_attention(*args).bfloat16()
        out[4, 11] *= 1.05
        return out

    monkeypatch.setattr(gathered, "sparse_mla_attention", wrong)
    served = start_fast(sizes=(8,))
    served.refresh(Mode.DECODE, [500] * 8)
    slots, batch = arena.permutation(8 * TOP_K).view(8, -1) + 64, served.batch(Mode.DECODE, [9], 8)
    q_nope, q_rope = queries(arena, 8, 16)
    named = {"q_rope": q_rope, "topk_indices": slots.to(arena.device)}
    with pytest.raises(VerificationError, match=r"layer 0 attention\[row 4, column 11\].*head 11"):
        served.backends[Mode.DECODE].forward_decode(
            q_nope, None, None, served.layer.attn_mqa, batch, **named
        )


@pytest.mark.parametrize(("every", "is_watched"), [(1, True), (100, False)])
def test_a_sample_takes_the_targets_index_keys_for_the_drafts(
    every, is_watched, start_fast, watcher, arena
):
    watcher.verifier.every, checked = every, []
    keys = arena.normal(2, 128).bfloat16().to(arena.device)
    for is_draft in (False, True):
        edit = partial(lambda runner, **role: vars(runner).update(role), is_draft_worker=is_draft)
        served = start_fast(sizes=(), edit=edit)
        with prefilling(served, [2], [2]) as (_, batch):
            positions = torch.arange(2, device=arena.device)
            served.layer.indexer._fused_k_prepare_and_store(keys, positions, batch, 0)
        checked.append(served.verifier.verified_calls["index keys"])
    assert checked == [1, 1 + is_watched]


def test_a_short_extension_is_gathered_from_its_requests_slots(start_fast, arena):
    served = start_fast(fp8=True)
    with prefilling(served, [3, 2], [2500, 30]) as (backend, batch):
        picked, positions = select_in_prefill(backend, batch, arena)
        assert counted() == {"metadata stock": 1, "top-k exact": 1}, "no attention was launched"
        attend(served, backend.forward_extend, batch, picked, arena)
    slots = served.pool[[1, 1, 1, 2, 2]].gather(1, positions.long().clamp(min=0))
    assert torch.equal(picked, slots.where(positions >= 0, -1))
    assert counted()["attention gathered"] == 1


def test_decode_takes_our_top_k_only_for_few_rows(start_fast, arena):
    served, mode = start_fast(3, sizes=(4, 5)), Mode.TARGET_VERIFY
    served.refresh(mode, [100] * 4)
    metadata = served.backends[mode].get_indexer_metadata(0, served.batch(mode, [100] * 4, 4))
    scores = arena.normal(16, 128).to(arena.device)
    positions = select.select_topk(scores, metadata.get_seqlens_expanded(), TOP_K).long()
    tables = served.pool[[4, 3, 2, 1]].repeat_interleave(4, 0)
    assert torch.equal(metadata.topk_transform(scores, TOP_K), tables.gather(1, positions))
    served.refresh(mode, [100] * 4)
    assert counted() == {"metadata fused": 2, "top-k exact": 1}
    served.refresh(mode, [100] * 5)
    assert counted() == {"metadata fused": 3, "top-k exact": 1, "top-k stock": 1}
    assert "faster" in features()["top-k in decode above 16 rows"]


def test_fast_attention_does_not_need_our_metadata(start_fast, arena, monkeypatch):
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.setattr(ReplayMetadata, "seams", (seam.reads("sglang.gone", "For a test."),))
    served = start_fast(sizes=(2,), verify=False)
    served.refresh(Mode.DECODE, [500, 40])
    backend, batch = served.backends[Mode.DECODE], served.batch(Mode.DECODE, [500, 40], 2)
    slots, (q_nope, q_rope) = served.pool[1:3, :TOP_K], queries(arena, 2, 16)
    named = {"q_rope": q_rope, "topk_indices": slots}
    out = backend.forward_decode(q_nope, None, None, served.layer.attn_mqa, batch, **named)
    keys = served.runner.token_to_kv_pool.keys
    expected = attention.sparse_mla_attention(q_nope, q_rope, keys, slots, SCALE)
    expect_close("out", out, expected, 5e-3)
    served.refresh(Mode.DECODE, [501, 41])
    assert counted() == {"metadata stock": 2, "attention gathered": 1}
    assert features()["decode attention"] == "" and "has no" in features()["fused replay metadata"]


def test_draft_rows_reach_deepgemm_in_pairs_under_one_schedule(start_fast, monkeypatch):
    plans, calls = [], []

    def plan(metadata, lengths):
        plans.append(lengths.shape)
        metadata.paged_mqa_schedule_metadata = 7

    def kernel(queries, keys, weights, lengths, table, schedule, width, clean_logits):
        calls.append((queries.shape[:2], lengths.tolist(), table.flatten().tolist(), schedule))
        return torch.zeros(lengths.numel(), width)

    served = start_fast(3, sizes=(2,))
    served.refresh(Mode.TARGET_VERIFY, [500, 40])
    backend, batch = (
        served.steps(Mode.TARGET_VERIFY)[0],
        served.batch(Mode.TARGET_VERIFY, [1, 1], 2),
    )
    monkeypatch.setattr(backend, "_refresh_paged_mqa_schedule_metadata", plan)
    lengths, table = torch.tensor([501, 502, 503, 504, 41, 42, 43, 44]), torch.arange(8) // 4
    inputs = (torch.zeros(9, 64, 128), None, torch.zeros(9, 64), lengths[:, None], table[:, None])
    with forward_context(ForwardContext(backend)):
        for layer_id in (0, 1, 0):
            backend.get_indexer_metadata(layer_id, batch)
            pairs.score_in_pairs(None, kernel, *inputs, None, 512, q_offset=8)
    assert calls == [((4, 2), [[501, 502], [503, 504], [41, 42], [43, 44]], [0, 0, 1, 1], 7)] * 3
    assert plans == [(4, 2)] * 2, "once for each forward pass"


def test_the_fp8_store_spares_the_padding_slot(start_fast, arena):
    pool = start_fast(fp8=True).runner.token_to_kv_pool
    before, (k_nope, k_rope) = pool.keys.clone(), queries(arena, 2, 1)
    slots = torch.tensor([0, 77], device=arena.device)
    pool._write_mla_kv_buffer(pool.keys[:, None], slots, k_nope, k_rope)
    assert (pool.keys != before).any(1).nonzero().tolist() == [[77]]
    expected = torch.cat([k_nope, k_rope], 2)[1].double()
    expect_close("the row", attention.read_kv(pool.keys, slots[1:]), expected, 0.04)


def on(path, **values):
    """Return flags that edit the part of the model runner at a dotted path."""
    return {"edit": lambda runner: vars(operator.attrgetter(path)(runner)).update(values)}


MASKED, DECODE = "masked prefill attention", "decode attention"
BESIDE, PROJECTIONS = "the indexer beside attention's queries", "fused indexer projections"
LAYER, CONFIG = "model.attention", "model_config.hf_config"


@pytest.mark.parametrize(
    ("flags", "left", "cause"),
    [
        ({"heads": 128}, [DECODE, MASKED], "128 heads"),
        ({"heads": 32}, [DECODE], "32 heads a rank with bf16"),
        ({"fast": ["decode"]}, [MASKED], "does not list prefill"),
        ({"fast": []}, [DECODE, MASKED, BESIDE, PROJECTIONS], "NSA_PLUGIN_FAST is off"),
        ({"steps": 2}, ["draft rows scored in pairs"], "an odd number"),
        ({"enable_lora": True}, [MASKED, BESIDE, PROJECTIONS], "LoRA"),
        ({"enable_return_indexer_topk": True}, [MASKED], "in stock's form"),
        ({"enable_two_batch_overlap": True}, [MASKED, BESIDE], "two-batch overlap"),
        ({"enable_torch_compile": True}, [BESIDE], "torch.compile"),
        (on(f"{LAYER}.attn_mqa", logit_cap=30.0), [DECODE, MASKED], "caps its attention"),
        (on(LAYER, learnable_sink_param=0), [DECODE, MASKED], "sinks"),
        (on(LAYER, use_deep_gemm_bmm=True), [MASKED], "in FP8"),
        (on(LAYER, prepare_attention_output_gate=id), [MASKED], "gates"),
        (on(LAYER, save_kv_cache=False), [MASKED], "share their KV"),
        (on(CONFIG, llama_4_scaling={"beta": 1}), [MASKED], "rescales"),
        (on("model_config", dtype=torch.float16), [DECODE, MASKED, PROJECTIONS], "float16"),
        (
            on("token_to_kv_pool", kv_scale_ue8m0=True) | {"fp8": True},
            ["fused FP8 KV store"],
            "two",
        ),
    ],
)
def test_what_is_left_to_stock_is_named(flags, left, cause, start_fast):
    backend = start_fast(sizes=(), **flags).steps(Mode.DECODE)[0]
    assert all(cause in features()[name] for name in left), features()
    assert (backend.dsa_decode_impl == "fa3") == (features().get(DECODE) == "")


def test_a_broadcast_selection_keeps_the_models_stream_and_stocks_form(start_fast):
    with envs.SGLANG_DSA_TOPK_BROADCAST.override(True):
        start_fast(sizes=())
    assert all("SGLANG_DSA_TOPK_BROADCAST" in features()[name] for name in (BESIDE, MASKED))


@pytest.mark.parametrize(
    ("heads", "fp8", "form"),
    [
        (16, False, "gathered"),
        (32, True, "gathered"),
        (32, False, "parts"),
        (128, True, "parts"),
    ],
)
def test_deterministic_inference_takes_one_kernel_at_any_size(
    heads, fp8, form, start_fast, arena, monkeypatch
):
    launches = []

    def note(name, q_nope, *_, splits=None, out=None):
        launches.append((name, splits))
        return q_nope

    monkeypatch.setattr(gathered, "sparse_mla_attention", partial(note, "gathered"))
    monkeypatch.setattr(parts, "attend_in_parts", lambda _, *call: note("parts", *call))
    flags = {"heads": heads, "fp8": fp8, "enable_deterministic_inference": True}
    served = start_fast(fast=[], sizes=(8,), verify=False, **flags)
    launches.clear()  # a GPU has had a warm-up
    slots = served.pool[1, :TOP_K]
    for length in (30, 2500):
        with prefilling(served, [length], [length]) as (backend, batch):
            assert not backend.use_mha
            attend(served, backend.forward_extend, batch, slots.expand(length, -1), arena, heads)
    served.refresh(Mode.DECODE, [5], 8)
    batch = served.batch(Mode.DECODE, [5], 8)
    attend(served, backend.forward_decode, batch, slots.expand(8, -1), arena, heads)
    assert launches == [(form, 8 if form == "gathered" else None)] * 3
    assert "top-k stock" not in counted() and runtime.current.status()["fast"]


def test_deterministic_inference_is_refused_where_stock_would_attend(start_fast, monkeypatch):
    monkeypatch.setattr(model, "is_hopper", lambda device: False)
    with pytest.raises(ValueError, match=r"cannot honour --enable-deterministic.*Hopper"):
        start_fast(enable_deterministic_inference=True)

"""The fast backend under SGLang's real methods, with a stand-in for the model and the cache."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from nsa_plugin.serving.dsa.topk import select_in_place
from sglang.srt.layers.attention.dsa import dsa_indexer as stock_indexer
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from integration.served_fast import SCALE, TOP_K, features, layer, prefill_batch, select_in_prefill
from nsa_plugin import Mode, VerificationError, counters
from nsa_plugin.reference import attention, select
from nsa_plugin.serving import graphs
from nsa_plugin.serving.dsa import choice, fast, fast_backend, pairs, routes, seams, spot_checks
from nsa_plugin.serving.dsa.adapter import DsaAdapter
from nsa_plugin.serving.dsa.metadata.buffers import FORWARD_MODES
from nsa_plugin.serving.runtime import runtime
from nsa_plugin.testing.arena import expect_close
from nsa_plugin.verify.replays import ReplayVerifier
from nsa_plugin.verify.report import Place


def queries(arena, rows, heads):
    q = arena.normal(rows, heads, 576).bfloat16().to(arena.device)
    return q[..., :512], q[..., 512:]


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
    assert batch.forward_mode is FORWARD_MODES[mode]
    out = forward(q_nope, None, None, layer(16), batch, q_rope=q_rope, topk_indices=slots)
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

    monkeypatch.setattr(fast_backend, "sparse_mla_attention", wrong)
    served = start_fast(sizes=(8,))
    served.refresh(Mode.DECODE, [500] * 8)
    slots, batch = arena.permutation(8 * TOP_K).view(8, -1) + 64, served.batch(Mode.DECODE, [9], 8)
    q_nope, q_rope = queries(arena, 8, 16)
    named = {"q_rope": q_rope, "topk_indices": slots.to(arena.device)}
    with pytest.raises(VerificationError, match=r"layer 0 attention\[row 4, column 11\].*head 11"):
        served.backends[Mode.DECODE].forward_decode(q_nope, None, None, layer(16), batch, **named)


@pytest.fixture
def capturing(every, watcher, monkeypatch, tmp_path):
    """Return spot checks that take every call to be part of a graph."""
    for module in (graphs, spot_checks):
        monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(watcher, "verifier", ReplayVerifier(every, tmp_path))
    monkeypatch.setattr(watcher, "_recorded", {})
    return spot_checks.SpotChecks(watcher, [0])


@pytest.mark.parametrize(("every", "expected"), [(1, "abcABC" * 8), (2, "abca")])
def test_the_ops_of_a_sampled_replay_take_turns(expected, capturing, watcher):
    checked, owner = [], object()

    def note(op, _):
        checked.append(op)
        return []

    def capture(*_):
        for op in "abcABC":  # two draft steps
            capturing.add(op.lower(), Place("decode", 1), 0, partial(note, op), torch.ones(1))

    watcher._capture(capture, owner, 1)
    for _ in range(8):
        watcher._replay(lambda *_: None, owner, 1)
    assert "".join(checked) == expected


@pytest.mark.parametrize(
    ("every", "rows", "holds"), [(100, 16, True), (100, 20, False), (1, 16, False)]
)
def test_a_small_sampled_graph_holds_what_others_copy(rows, holds, capturing, watcher):
    seen, owner, result = [], object(), torch.zeros(rows)

    def note(sample):
        seen.append(sample.tolist())
        return []

    watcher._capture(lambda *_: capturing.add("op", Place("decode", 1), 0, note, result), owner, 1)
    # This replay repeats the op's write, but not a copy's.
    watcher._replay(lambda *_: result.copy_(torch.arange(rows)), owner, 1)
    assert seen == [[0, 4, 8, 12] if holds else [0, 0, 0, 0]]


@pytest.mark.parametrize(("every", "watched"), [(1, ["target", "draft"]), (100, ["target"])])
def test_a_sample_takes_the_targets_front_for_the_drafts(every, watched, start_fast, watcher):
    watcher.verifier.every, fronts = every, []
    backend = start_fast(sizes=()).steps(Mode.DECODE)[0]
    chosen = runtime().adapters[DsaAdapter]._fast["target"].choice
    chosen.runs = lambda feature: feature is seams.INDEXER_FRONT
    for model in ("target", "draft"):
        indexer = stock_indexer.Indexer.__new__(stock_indexer.Indexer)
        vars(indexer).update(n_heads=64)
        chosen.indexers, chosen.is_draft = [indexer], model == "draft"
        fast.FastPath(chosen, backend, watcher)
        if indexer._checks:
            fronts.append(model)
    assert fronts == watched


@pytest.mark.parametrize("fp8", [False, True])
def test_a_masked_batch_gets_rows_of_its_expanded_keys(fp8, start_fast, arena, monkeypatch):
    monkeypatch.setattr(routes, "masked_wins", lambda *_: True)
    served = start_fast(fp8=fp8, heads=2)
    backend, batch = served.backends[Mode.DECODE], prefill_batch(served, [9, 5], [2100, 70])
    backend.init_forward_metadata(batch)
    assert backend.use_mha and counters.BATCHES.counts["attention", "masked"] == 1
    _, positions, starts = select_in_prefill(backend, batch, arena)
    q, k, v = (
        arena.normal(tokens, 2, width).bfloat16().to(arena.device)
        for tokens, width in ((14, 192), (2170, 192), (2170, 128))
    )
    out = backend.forward_extend(q, k, v, layer(2, 192, 128), batch, save_kv_cache=False)
    bounds = (torch.tensor([0, 9, 14]), torch.tensor([0, 2100, 2170]))
    rows = torch.where(positions < 0, -1, positions + starts[:, None])
    expect_close("out", out, attention.masked_attention(q, k, v, rows, *bounds, SCALE), 7e-3)
    assert served.verifier.verified_calls == {"top-k": 1, "masked attention": 1}


def test_a_short_extension_is_gathered_from_its_requests_slots(start_fast, arena):
    served = start_fast(fp8=True)
    backend, batch = served.backends[Mode.DECODE], prefill_batch(served, [3, 2], [2500, 30])
    backend.init_forward_metadata(batch)
    assert not backend.use_mha and counters.BATCHES.counts["attention", "gathered"] == 1
    picked, positions, _ = select_in_prefill(backend, batch, arena)
    slots = served.pool[[1, 1, 1, 2, 2]].gather(1, positions.long().clamp(min=0))
    assert torch.equal(picked, slots.where(positions >= 0, -1))


def test_a_prefills_selection_is_written_straight_into_stocks_result(start_fast, arena):
    served = start_fast()
    backend, batch = served.backends[Mode.DECODE], prefill_batch(served, [3], [2500])
    backend.init_forward_metadata(batch)
    metadata, indexer = backend.get_indexer_metadata(0, batch), SimpleNamespace(index_topk=TOP_K)
    scores, (starts, _) = (
        arena.normal(3, 2500).to(arena.device),
        metadata.get_indexer_kvcache_range(),
    )

    def without_stocks_copy(*arguments):
        metadata.topk_transform(scores, TOP_K, ks=starts)
        return arguments[-1]

    result = select_in_place(without_stocks_copy, indexer, False, batch, 0, scores, None, metadata)
    positions = select.select_topk(scores, metadata.get_seqlens_expanded(), TOP_K)
    assert torch.equal(result, served.pool[1][positions.long()])


def test_decode_takes_our_top_k_only_for_few_rows(start_fast):
    served = start_fast(3, sizes=(4, 5))
    for requests, kernel in ((4, "exact"), (5, "stock")):
        served.refresh(Mode.TARGET_VERIFY, [500] * requests)
        assert counters.BATCHES.counts["top-k", kernel] == 1
    assert "faster" in features()["top-k in decode above 16 rows"]


def test_draft_rows_reach_deepgemm_in_pairs_under_one_schedule(start_fast, monkeypatch):
    plans, calls = [], []
    library = SimpleNamespace(
        get_num_sms=lambda: 132, get_paged_mqa_logits_metadata=lambda *args: plans.append(args) or 7
    )
    monkeypatch.setattr(pairs.stock, "deep_gemm", library, raising=False)

    def kernel(queries, keys, weights, lengths, table, schedule, width, clean_logits):
        calls.append((queries.shape[:2], lengths.tolist(), table.flatten().tolist(), schedule))
        return torch.zeros(lengths.numel(), width)

    served = start_fast(3, sizes=(2,))
    served.refresh(Mode.TARGET_VERIFY, [500, 40])
    backend, batch = (
        served.steps(Mode.TARGET_VERIFY)[0],
        served.batch(Mode.TARGET_VERIFY, [1, 1], 2),
    )
    lengths, table = torch.tensor([501, 502, 503, 504, 41, 42, 43, 44]), torch.arange(8) // 4
    inputs = (torch.zeros(9, 64, 128), None, torch.zeros(9, 64), lengths[:, None], table[:, None])
    with forward_context(ForwardContext(backend)):
        for layer_id in (0, 1, 0):
            backend.get_indexer_metadata(layer_id, batch)
            pairs.score_in_pairs(None, kernel, *inputs, None, 512, q_offset=8)
    assert calls == [((4, 2), [[501, 502], [503, 504], [41, 42], [43, 44]], [0, 0, 1, 1], 7)] * 3
    assert len(plans) == 2, "once for each forward pass"


def test_the_fp8_store_spares_the_padding_slot(start_fast, arena):
    pool = start_fast(fp8=True).runner.token_to_kv_pool
    before, (k_nope, k_rope) = pool.keys.clone(), queries(arena, 2, 1)
    slots = torch.tensor([0, 77], device=arena.device)
    pool._write_mla_kv_buffer(pool.keys[:, None], slots, k_nope, k_rope)
    assert (pool.keys != before).any(1).nonzero().tolist() == [[77]]
    expected = torch.cat([k_nope, k_rope], 2)[1].double()
    expect_close("the row", attention.read_kv(pool.keys, slots[1:]), expected, 0.04)


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (
            {"heads": 128},
            {"decode attention": "128 heads", "masked prefill attention": "128 heads"},
        ),
        ({"fast": ["decode"]}, {"masked prefill attention": "does not list prefill"}),
        ({"heads": 32}, {"decode attention": "32 heads a rank with bf16"}),
        ({"steps": 2}, {"draft rows scored in pairs": "an odd number"}),
        ({"fast": []}, {"attention and the indexer": "NSA_PLUGIN_FAST is off"}),
    ],
)
def test_what_is_left_to_stock_is_named(flags, left, start_fast):
    backend = start_fast(sizes=(), **flags).steps(Mode.DECODE)[0]
    assert all(cause in features()[name] for name, cause in left.items())
    assert (backend.dsa_decode_impl == "fa3") == (features().get("decode attention") == "")


@pytest.mark.parametrize(
    ("sizes", "reason"), [((2,), ""), ((), "no decode CUDA graph was captured")]
)
def test_the_indexers_own_stream_is_active_only_with_graphs(sizes, reason, start_fast, monkeypatch):
    monkeypatch.setattr(choice.Choice, "_overlap_obstacle", lambda self: None)
    monkeypatch.setattr(fast, "Overlap", lambda layers: None)
    start_fast(sizes=sizes)
    assert features()["the indexer beside attention's queries"] == reason


def test_deterministic_inference_takes_one_kernel_at_any_size(start_fast, monkeypatch):
    monkeypatch.setattr(choice.Choice, "_is_fused_by_stock", lambda self: True)
    served = start_fast(fast=[], heads=128, enable_deterministic_inference=True)
    backend = served.backends[Mode.DECODE]
    for length in (30, 2500):
        backend.init_forward_metadata(prefill_batch(served, [length], [length]))
    served.refresh(Mode.DECODE, [5], 4)
    assert counters.BATCHES.counts["attention", "gathered"] == 3
    assert counters.BATCHES.counts["top-k", "exact"] == 3


def test_deterministic_inference_is_refused_where_stock_would_attend(start_fast, monkeypatch):
    monkeypatch.setattr(choice, "is_hopper", lambda device: False)
    with pytest.raises(ValueError, match=r"cannot honour --enable-deterministic.*Hopper"):
        start_fast(enable_deterministic_inference=True)

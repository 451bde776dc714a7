"""V4.1's selection beside stock's and before a float64 judge, outside prefill graphs."""

import gc
import weakref

import pytest
import torch
from sglang.srt.layers.attention import deepseek_v4_backend as stock
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative import ragged_verify

from integration.probe.v41_judge import move_one_block
from integration.wiring.served_v4 import TOP_K, reasons
from integration.wiring.served_v41 import BLOCKS, SLACK
from nsa_plugin import VerificationError, counters
from nsa_plugin.reference import blocks as by_blocks
from nsa_plugin.reference import fp4_scores
from nsa_plugin.serving.stock import release
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.indexer.rows import SCORE_BYTES
from nsa_plugin.serving.v4.v41_indexer import keys, selection
from nsa_plugin.serving.v4.v41_indexer.decode import Fp4Decode, equal_requests
from nsa_plugin.settings import FAST_SWITCHES

NEWER = pytest.mark.sglang("1.0.1")
MIXED = [2, 2, 4], [8001, 2, 8 * BLOCKS + 2]
"""New and total tokens: a long prefix, a row with no key, and rows at the candidates' edge."""
PREFILL, DECODE = "FP4 selection in prefill", "FP4 selection in decode"
CHECKED = {"selection": 1, "candidate blocks": 1, "selection among candidates": 1}


def assert_near_to_stocks(ours, theirs):
    """Stock rounds its scores to bf16, so it selects a few other keys."""
    for own, other in zip(ours, theirs, strict=True):
        for row, others in zip(own.selected, other.selected, strict=True):
            assert (row >= 0).sum() == (others >= 0).sum()
            assert torch.isin(row, others).sum() >= 0.95 * TOP_K


@NEWER
@pytest.mark.parametrize(
    ("mode", "new", "total"),
    [
        (ForwardMode.EXTEND, *MIXED),
        (ForwardMode.DECODE, [1, 1, 1], [8001, 1, 1030]),
        (ForwardMode.TARGET_VERIFY, [3, 3], [700, 7002]),
    ],
    ids=["prefill", "decode", "verify"],
)
def test_selections_are_the_best_and_near_to_stocks(mode, new, total, start_v41, watcher, device):
    """The interpreter cannot run stock's kernel for decode, so there stock prefills the rows."""
    found, stocks_mode = [], mode if device.type == "cuda" else ForwardMode.EXTEND
    for fast, own_mode in ((FAST_SWITCHES, mode), (["prefill"], stocks_mode)):
        model = start_v41(fast, speculative_num_draft_tokens=3)
        found.append(model.select(model.batch(own_mode, new, total)))
    model.assert_right(found[0])
    assert_near_to_stocks(*found)
    assert watcher.verifier.verified_calls == CHECKED
    stages = (("scores", "fp4"), ("scores", "candidates"), ("top-k", "exact"))
    assert counters.BATCHES.counts == dict.fromkeys(stages, 1)


@NEWER
def test_a_ragged_verify_step_selects_for_each_requests_own_rows(start_v41, monkeypatch, device):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    model, new = start_v41(speculative_num_draft_tokens=3), [3, 1]
    batch = model.batch(ForwardMode.TARGET_VERIFY, new, [7003, 5001])
    batch.ragged_verify_layout = ragged_verify.RaggedVerifyLayout.from_verify_lens(
        verify_lens_cpu=new, device=device, grid=[4]
    )
    model.assert_right(model.select(batch))
    assert "ragged" in reasons(model)["fused replay metadata"]


@NEWER
def test_candidates_change_what_the_last_layer_selects(start_v41):
    """Otherwise the other tests would not show that it keeps to them."""
    unfiltered = start_v41(config={"candidate_topk_blocks": 0})
    found = unfiltered.select(unfiltered.prefill([1], [8001]))
    for layer in found:
        indexer = layer.module.indexer
        indexer.candidate_topk_blocks = BLOCKS
        indexer.is_candidate_source, indexer.uses_candidates = (
            layer.module.layer_id == number for number in (2, 3)
        )
    errors = unfiltered.errors(found)
    assert errors["full"] == errors["publishing"] == 0 and errors["among candidates"] > 0.5


@NEWER
@pytest.mark.parametrize(("total", "launches"), [(TOP_K, 0), (2 * TOP_K + 1, 2), (8 * BLOCKS, 3)])
def test_short_requests_are_scored_only_where_they_must_choose(
    total, launches, start_v41, monkeypatch
):
    model, score, blocks = start_v41(), selection.fp4_index_scores, []
    monkeypatch.setattr(
        selection,
        "fp4_index_scores",
        lambda *args, **options: (blocks.append(options["blocks"]), score(*args, **options)),
    )
    model.assert_right(model.select(model.prefill([2, 3], [total, 40])))
    assert blocks == [None] * launches


@NEWER
def test_pieces_and_a_top_k_by_blocks_change_no_selection(start_v41, monkeypatch, watcher):
    whole = start_v41()
    expected = whole.select(whole.prefill([5, 2], [8001, 4500]))
    monkeypatch.setattr(keys, "SCORE_BYTES", 4 * 8 * BLOCKS * 6)
    monkeypatch.setattr(costs, "topk_by_blocks_wins", lambda *_: True)
    cut = start_v41()
    found = cut.select(cut.prefill([5, 2], [8001, 4500]))
    assert watcher.verifier.verified_calls["candidate blocks"] > 3
    for own, other in zip(found, expected, strict=True):
        assert torch.equal(own.selected, other.selected)


@NEWER
def test_under_bounded_replay_the_later_layers_select_for_the_tail(start_v41, monkeypatch):
    monkeypatch.setattr(stock, "SWA_WINDOW", 2)
    model = start_v41(enable_decoder_swa_bounded_replay=True)
    found = model.select(model.prefill([3, 1, 4], [8001, 5000, 6003]), tail=True)
    assert [len(layer.selected) for layer in found] == [8, 5, 5]
    model.assert_right(found)


@pytest.mark.parametrize("among_candidates", [False, True])
@pytest.mark.parametrize(("requests", "rows"), [(1, 8192), (256, 6)], ids=["prefill", "verify"])
def test_scores_at_a_million_tokens_stay_within_their_bound(requests, rows, among_candidates):
    by_row = torch.zeros(requests * rows, dtype=torch.int32)
    seen = equal_requests(by_row, by_row, by_row.new_zeros(requests, 2**14), 64)
    pieces, scored = seen.pieces(TOP_K, 2**14, among_candidates), []
    for piece in pieces:
        assert piece.width == (2**14 if among_candidates else 2**20)
        beside = 0 if among_candidates else piece.width // 8 + 2**14
        assert len(piece.lengths) * (piece.width + beside) * 4 <= SCORE_BYTES
        (run,) = piece.runs
        assert requests == 1 or len(run.lengths) == rows * len(run.page_table)
        scored += range(len(by_row))[piece.rows][run.rows]
    assert scored == list(range(len(by_row)))


@NEWER
@pytest.mark.gpu
def test_rows_of_a_million_keys_select_the_best_in_bounded_memory(start_v41, arena, monkeypatch):
    model, rows = start_v41(config={"candidate_topk_blocks": 2048}, verify=False), 512
    with torch.device(arena.device):
        cache = torch.randint(256, (2**14, 68 * 64), dtype=torch.uint8)
        cache[:, 64 * 64 :] = cache[:, 64 * 64 :] % 2 + 126
        table, lengths = torch.randperm(2**14).int()[None], 2**20 - torch.arange(rows).int().flip(0)
        q = torch.randint(-3, 4, (2, rows, 32, 128)).bfloat16()
        weights, out = torch.randn(2, rows, 32).bfloat16(), lengths.new_empty(2, rows, TOP_K)
    monkeypatch.setattr(model.pool, "get_index_k_with_scale_buffer", lambda layer_id: cache)
    seen = equal_requests(lengths, lengths * 0, table, 64)
    feature = model.backend.served_model.get(Fp4Decode)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for layer, *projected, own in zip(model.layers[1:], q, weights, out, strict=True):
        feature.select_for(model.backend.batch, layer, seen, projected.copy, own)
    taken = torch.cuda.max_memory_allocated() - before
    print(f"{taken / 2**20:.1f} MiB for {rows} rows")
    assert taken <= SCORE_BYTES + rows * 2**14 + 2**22

    slots = (table[0, :, None] * 64 + torch.arange(64, device=arena.device)).flatten()
    for row in (slice(0, 1), slice(rows - 1, rows)):
        source, later = (
            fp4_scores.fp4_index_scores(q[n, row], weights[n, row], cache, 64, table, lengths[row])
            for n in range(2)
        )
        best = by_blocks.block_maxima(source, lengths[row])[0].topk(2048).indices
        candidates = by_blocks.keys_of(best, lengths[row])[0]
        among = torch.full_like(later[0], -torch.inf)
        among[candidates[candidates >= 0]] = later[0, candidates[candidates >= 0]]
        for scores, picked in ((source[0], out[0, row]), (among, out[1, row])):
            agreeing = int(torch.isin(slots[scores.topk(TOP_K).indices], picked).sum())
            print(f"{agreeing} of {TOP_K} keys are float64's")
            assert agreeing >= TOP_K - 2, "only a near tie may go the other way"


@NEWER
def test_one_wrong_candidate_block_fails_the_judge_and_the_verifier(start_v41, monkeypatch):
    def with_a_wrong_block(scores, lengths, k, **options):
        result = select_topk(scores, lengths, k, **options)
        if k == BLOCKS:
            move_one_block(result, 1)

    select_topk = selection.select_topk
    monkeypatch.setattr(selection, "select_topk", with_a_wrong_block)
    model = start_v41(verify=False)
    errors = model.errors(model.select(model.prefill([3], [8001])))
    assert errors["full"] <= SLACK and errors["among candidates"] > 0.2
    model = start_v41()
    with pytest.raises(VerificationError, match=r"layer 2 selection's candidate blocks\[row 0"):
        model.select(model.prefill([3], [8001]))


@NEWER
@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("fault", ["weights", "slot"])
def test_the_verifier_finds_wrong_scores_and_a_wrong_slot(fault, layer, start_v41, monkeypatch):
    def without_a_head(q, weights, *rest, blocks, out):
        if (blocks is None) == (layer == 1):
            weights = weights * (weights.abs() < weights.abs().amax(1, keepdim=True))
        score(q, weights, *rest, blocks=blocks, out=out)

    def with_a_wrong_slot(scores, lengths, k, **options):
        result = select_topk(scores, lengths, k, **options)
        if layer == 1 or (scores.shape[1] == 8 * BLOCKS and len(calls) == 3):
            result[2, 7] += 1
        calls.append(k)

    model = start_v41()
    score, select_topk, calls = selection.fp4_index_scores, selection.select_topk, []
    if fault == "weights":
        monkeypatch.setattr(selection, "fp4_index_scores", without_a_head)
    else:
        monkeypatch.setattr(selection, "select_topk", with_a_wrong_slot)
    place = "'s sampled scores" if fault == "weights" else r"\[row 2, column 7\]"
    with pytest.raises(VerificationError, match=f"layer {layer} selection{place}"):
        model.select(model.prefill([3], [8001]))


@NEWER
def test_a_batchs_tables_are_freed_when_the_next_begins(start_v41, request):
    """SGLang can turn the garbage collector off, and a cycle would then keep GPU memory."""
    model = start_v41(verify=False, enable_decoder_swa_bounded_replay=True)
    gc.disable()
    request.addfinalizer(gc.enable)
    model.select(model.prefill([1], [5000]), tail=True)
    assert not any(model.backend.forward_metadata.low_ratio_k_slots.values())
    candidates = weakref.ref(model.backend.batch.tail.keys[1].candidates.blocks)
    assert candidates() is not None
    model.backend.init_forward_metadata(model.prefill([1], [1]))
    assert candidates() is None


@NEWER
@pytest.mark.parametrize(
    ("options", "left", "cause"),
    [
        ({"fast": ["indexer"]}, [PREFILL], "it needs prefill attention"),
        ({"fast": ["prefill", "decode"]}, [PREFILL, DECODE], "does not list indexer"),
        ({"dsa_topk_backend": "torch"}, [PREFILL, DECODE], "--dsa-topk-backend"),
        ({"config": {"candidate_block_size": 16}}, [PREFILL, DECODE], "blocks of 8"),
        ({"config": {"candidate_source_layer_id": 1}}, [PREFILL, DECODE], "one ratio"),
        ({"config": {"candidate_topk_blocks": TOP_K}}, [PREFILL, DECODE], "more candidate blocks"),
    ],
)
def test_what_is_left_to_stock_is_named(options, left, cause, start_v41):
    found = reasons(start_v41(**options))
    assert [name for name in (PREFILL, DECODE) if found[name]] == left
    assert all(cause in found[name] for name in left)


def test_only_an_older_release_is_told_to_upgrade(start_v4, caplog):
    reason = reasons(start_v4(FAST_SWITCHES, ratios=(0, 2, 1)))[DECODE]
    assert ("needs SGLang 1.0.1" in reason) == release.is_before("1.0.1")
    assert f"left to stock: {DECODE}" not in caplog.text

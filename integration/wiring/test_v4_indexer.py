"""V4's selection in prefill, eagerly and through the pauses of a graph, and its top-k in decode."""

import os
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsv4 import indexer as stock_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from sglang.srt.models import deepseek_v4 as stock_model

from integration.wiring.served_v4 import SCALE, TOP_K, reasons
from nsa_plugin import CacheRows, VerificationError, counters
from nsa_plugin.check.arena import expect_close
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.reference import select, window
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.v4 import costs, graphs
from nsa_plugin.serving.v4.indexer import rows, selection
from nsa_plugin.settings import FAST_PARTS

MIXED = [1, 3, 9], [2501, 3, 2055]
"""New and total tokens: one row on a long prefix, a request with no key, one at top-k's edge."""
SHORT = [5, 6], [5, 300]
DETERMINISTIC = "--attention-backend nsa_plugin --enable-deterministic-inference"


def test_rows_select_their_own_requests_best_keys(start_v4, v4_prefill, watcher):
    prefill = v4_prefill(start_v4(FAST_PARTS))
    for lengths in (MIXED, SHORT):
        batch = prefill.batch(*lengths)
        assert torch.equal(prefill.select(batch), prefill.expected(batch))
    assert prefill.slices == [(13, 625 + 513)], "short requests need no scores"
    assert prefill.stored == [13, 11]
    assert counters.BATCHES.counts["top-k", "exact"] == 2
    assert watcher.verifier.verified_calls == {"top-k": 1}


def test_keys_and_scores_stay_within_their_bounds(start_v4, v4_prefill, monkeypatch):
    monkeypatch.setattr(rows, "KEY_BYTES", 600 * 132)
    monkeypatch.setattr(rows, "SCORE_BYTES", 4 * 768 * 4)
    prefill = v4_prefill(start_v4(FAST_PARTS))
    batch = prefill.batch(*MIXED)
    assert torch.equal(prefill.select(batch), prefill.expected(batch))
    assert prefill.slices == [(1, 625), *[(4, 513)] * 3]


@pytest.mark.sglang("0.5.23")
def test_long_rows_go_to_stocks_top_k_unless_they_are_verified(start_v4, v4_prefill, monkeypatch):
    def in_torch(scores, lengths, page_tables, out, page_size, plan):
        assert torch.equal(plan, lengths)
        out.copy_(select.select_topk(scores, lengths, TOP_K, page_table=page_tables))

    monkeypatch.setattr(costs, "MAX_TOPK_REQUEST", 2500)
    monkeypatch.setattr(rows, "SCORE_BYTES", 4 * 768 * 4)
    verified, unverified = start_v4(FAST_PARTS), start_v4(FAST_PARTS, verify=False)
    monkeypatch.setattr(stock_indexer, "topk_transform_paged_v2", in_torch)
    monkeypatch.setattr(stock_indexer, "plan_topk_v2", torch.clone)
    for served, whose in ((verified, "exact"), (unverified, "stock")):
        prefill = v4_prefill(served)
        batch = prefill.batch(*MIXED)
        assert torch.equal(prefill.select(batch), prefill.expected(batch))
        assert counters.BATCHES.counts["top-k", whose] == 1


def test_4096_rows_on_400_000_tokens_take_under_half_a_gibibyte():
    planned = rows.plan_rows([4096], [404_096], torch.arange(4096), 132, torch.device("cpu"))
    (piece,) = planned.pieces
    assert [row for own in piece.slices for row in range(own.start, own.stop)] == [*range(4096)]
    most_rows = max(own.stop - own.start for own in piece.slices)
    assert most_rows * rows.score_width(piece.longest) * 4 + piece.keys * 132 < 2**29


def test_the_verifier_finds_one_wrong_slot(start_v4, v4_prefill, monkeypatch):
    def wrong(out, usual_length, **arguments):
        out.copy_(select.select_topk(**arguments))
        out[4, 7] += 1

    monkeypatch.setattr(selection, "select_topk", wrong)
    prefill = v4_prefill(start_v4(FAST_PARTS))
    with pytest.raises(VerificationError, match=r"layer 1 top-k\[row 4, column 7\]"):
        prefill.select(prefill.batch(*MIXED))


def test_a_graph_selects_and_attends_in_one_pause_on_tables_of_live_width(
    start_v4, v4_prefill, arena, monkeypatch
):
    served = start_v4(FAST_PARTS)
    prefill, backend = v4_prefill(served), served.backend
    pool, context = backend.token_to_kv_pool, SimpleNamespace()
    monkeypatch.setattr(graphs, "get_attn_backend", lambda: backend)
    monkeypatch.setattr(graphs, "get_tc_piecewise_forward_context", lambda: context)
    cache, every_slot = pool.get_extra_key_buffer(1), torch.arange(2048, device=arena.device)
    window.write_tokens(cache, 64, every_slot, arena.normal(2048, 512).to(arena.device))
    assert "none was captured" in reasons(served)["prefill graphs"]

    capture = backend.init_forward_metadata_for_breakable_cuda_graph_capture
    captured = {size: capture(prefill.batch([size], [size])) for size in (16, 24)}
    for size, lengths, pages in ((16, MIXED, 10), (16, SHORT, 2), (24, MIXED, 10)):
        batch = context.forward_batch = prefill.batch(*lengths, padded=size)
        backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(captured[size], batch)
        q = arena.normal(size, 64, 512).bfloat16().to(arena.device)
        out, sinks, real = torch.full_like(q, torch.nan), q.new_zeros(64).float(), sum(lengths[0])
        batch.global_num_token_non_padded_cpu = batch.num_token_non_padded_cpu = real
        with enable_breakable_cuda_graph():
            prefill.slices.clear()
            prefill.index(batch)
            assert not prefill.slices, "what a graph captures must not follow the lengths"
            stock_model.bcg_deepseek_v4_attention_with_output(q, q, out, 1, 4, sinks, False)
        tables, slots = captured[size].core_attn_metadata, prefill.expected(batch)
        assert torch.equal(prefill.selected(batch), slots) and tables.page_table.shape[1] == pages
        recent = tables.swa_page_indices[:real], tables.swa_topk_lengths[:real]
        caches = (
            CacheRows(pool.get_swa_key_buffer_radix(1), 256, *recent),
            CacheRows(cache, 64, slots, None),
        )
        expected = window.window_sparse_attention(q[:real, :2], *caches, sinks[:2], SCALE)
        expect_close("out", out[:real, :2], expected, 7e-3)
        assert not out[real:, :2].any()
    assert captured[16].core_attn_metadata.page_table is None
    assert not reasons(served)["prefill graphs"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fast": ["indexer"]}, "needs positions"),
        ({"ratios": (0, 2, 1)}, "V4.1"),
        ({"enable_return_indexer_topk": True}, "--enable-return-indexer-topk"),
    ],
)
def test_a_selection_that_is_left_to_stock_is_named(options, cause, start_v4):
    assert cause in reasons(start_v4(**{"fast": FAST_PARTS} | options))["exact top-k in prefill"]


@pytest.mark.sglang("0.5.23")
def test_deterministic_decode_has_our_top_k_in_stocks_indexer(
    start_v4, arena, monkeypatch, watcher
):
    for name, value in (("USE_FLASHINFER_MHC", "1"), ("FUSE_MHC_POST_PRE", "0")):
        monkeypatch.setenv(f"SGLANG_OPT_{name}", value)
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
    monkeypatch.setattr(stock_model, "_cuda_sm_count", lambda: 132)
    served = start_v4(enable_deterministic_inference=True)
    assert not reasons(served)["deterministic inference"]
    assert {stock_model._flashinfer_mhc_pre_num_splits(n, 16384) for n in (1, 8192)} == {16}

    scores, device = arena.normal(2, 640).round().to(arena.device), arena.device
    monkeypatch.setattr(stock_indexer, "fp8_paged_mqa_logits_torch", lambda *_: scores)
    lengths = torch.tensor([600, 9], dtype=torch.int32, device=device)
    pages, out = arena.permutation(20).view(2, 10).int().to(device), lengths.new_zeros(2, TOP_K)
    plans = stock_indexer.PagedIndexerMetadata(256, 64, pages, lengths, use_topk_v2=False)
    tables = SimpleNamespace(
        positions=lengths * 4, c4_sparse_page_indices=out, c4_sparse_raw_indices=None
    )
    served.backend.forward_metadata = SimpleNamespace(indexer_metadata=plans, core_metadata=tables)
    served.indexer.use_fp4_indexer = False
    served.indexer.compute_q = lambda *_: (torch.zeros(2, 2, 128), torch.zeros(2, 2, 1))
    batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, batch_size=2)
    served.indexer(scores, scores, batch, served.backend, skip_compressor=True)
    assert torch.equal(out, select.select_topk(scores, lengths, TOP_K, page_table=pages))
    assert watcher.verifier.verified_calls == {"top-k": 1}


@pytest.mark.sglang("0.5.23")
def test_deterministic_inference_chooses_an_invariant_mhc_or_says_what_varies(resolve):
    for name in ("SGLANG_OPT_USE_FLASHINFER_MHC", "SGLANG_OPT_FUSE_MHC_POST_PRE"):
        os.environ.pop(name, None)
    assert not flags.resolved(resolve(DETERMINISTIC, CONFIGS["v4"])).disable_radix_cache
    assert flags.is_on("SGLANG_OPT_USE_FLASHINFER_MHC")
    with pytest.raises(ValueError, match=r"cannot honour .*V4\.1's top-k"):
        resolve(DETERMINISTIC, CONFIGS["v4.1"])
    os.environ["SGLANG_OPT_FUSE_MHC_POST_PRE"] = "1"
    with pytest.raises(ValueError, match=r"cannot honour .*SGLANG_OPT_FUSE_MHC_POST_PRE=0"):
        resolve(DETERMINISTIC, CONFIGS["v4"])


@pytest.mark.parametrize(
    ("fast", "line", "kind"),
    [
        ("1", "--tp-size 4", "breakable"),
        ("0", "--tp-size 4", "disabled"),
        ("prefill,decode", "--tp-size 4", "disabled"),
        ("1", "--tp-size 2", "disabled"),
        ("1", "--tp-size 4 --mem-fraction-static 0.9", "disabled"),
        ("1", "--tp-size 4 --cuda-graph-backend-prefill disabled", "disabled"),
        ("1", "--tp-size 4 --enable-memory-saver", "disabled"),
        ("1", "--tp-size 4 --enable-return-indexer-topk", "disabled"),
    ],
)
def test_prefill_graphs_are_on_where_our_indexer_keeps_them_small(
    fast, line, kind, resolve, monkeypatch
):
    monkeypatch.setattr("nsa_plugin.serving.stock.graphs.is_hopper", lambda device: True)
    os.environ["NSA_PLUGIN_FAST"] = fast
    line = f"--attention-backend nsa_plugin --chunked-prefill-size 16384 {line}"
    server_args = resolve(line, CONFIGS["v4"] | {"num_attention_heads": 64})
    found = flags.resolved(server_args).cuda_graph_config.prefill
    assert found.backend == kind
    assert kind == "disabled" or found.max_bs == max(found.bs) <= 8192


@pytest.mark.sglang("0.5.23")
@pytest.mark.parametrize("line", ["", "--speculative-algorithm DSPARK"])
def test_v41_and_dspark_get_graphs_on_the_release_where_they_ran(line, resolve, monkeypatch):
    monkeypatch.setattr("nsa_plugin.serving.stock.graphs.is_hopper", lambda device: True)
    os.environ["NSA_PLUGIN_FAST"] = "1"
    line = f"--attention-backend nsa_plugin --chunked-prefill-size 8192 --tp-size 8 {line}"
    server_args = resolve(line, CONFIGS["v4.1"] | {"num_attention_heads": 64})
    found = flags.resolved(server_args).cuda_graph_config.prefill
    if version("sglang") == "0.5.23":
        assert found.backend == "disabled"
    else:
        assert (found.backend, found.bs) == ("breakable", list(costs.V41_GRAPH_SIZES))

"""V4's selection in prefill, outside graphs, and its top-k in decode."""

import gc
import os
import weakref
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsv4 import indexer as stock_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.models import deepseek_v4 as stock_model

from integration.wiring.served_v4 import TOP_K, reasons
from integration.wiring.test_v4_attention import begin_batch
from nsa_plugin import VerificationError, counters
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.reference import select
from nsa_plugin.serving.selection import topk
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.v4.indexer import rows
from nsa_plugin.serving.v4.indexer.paged import PagedIndexer
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.settings import FAST_SWITCHES

MIXED = [1, 3, 9], [2501, 3, 2055]
"""New and total tokens: one row on a long prefix, a request with no key, one at top-k's edge."""
SHORT = [5, 6], [5, 300]
DETERMINISTIC = "--attention-backend nsa_plugin --enable-deterministic-inference"


def test_rows_select_their_own_requests_best_keys(start_v4, v4_prefill, watcher):
    prefill = v4_prefill(start_v4(FAST_SWITCHES))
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
    prefill = v4_prefill(start_v4(FAST_SWITCHES))
    batch = prefill.batch(*MIXED)
    assert torch.equal(prefill.select(batch), prefill.expected(batch))
    assert prefill.slices == [(1, 625), *[(4, 513)] * 3]


@pytest.mark.sglang("0.5.23")
def test_long_rows_go_to_stocks_top_k_unless_they_are_verified(start_v4, v4_prefill, monkeypatch):
    def in_torch(scores, lengths, page_tables, out, page_size, plan):
        assert torch.equal(plan, lengths)
        out.copy_(select.select_topk(scores, lengths, TOP_K, page_table=page_tables))

    monkeypatch.setattr(PrefillSelection, "max_tokens", 2500)
    monkeypatch.setattr(rows, "SCORE_BYTES", 4 * 768 * 4)
    verified, unverified = start_v4(FAST_SWITCHES), start_v4(FAST_SWITCHES, verify=False)
    monkeypatch.setattr(stock_indexer, "topk_transform_paged_v2", in_torch)
    monkeypatch.setattr(stock_indexer, "plan_topk_v2", torch.clone)
    for served, whose in ((verified, "exact"), (unverified, "stock")):
        prefill = v4_prefill(served)
        batch = prefill.batch(*MIXED)
        assert torch.equal(prefill.select(batch), prefill.expected(batch))
        assert counters.BATCHES.counts["top-k", whose] == 1


@pytest.mark.parametrize(
    ("new", "groups"), [([2, 6, 12], [10, 2]), ([1, 7, 12], [20, 1]), ([2, 6, 300], None)]
)
def test_few_rows_are_scored_in_their_pages(new, groups, start_v4, v4_prefill, monkeypatch):
    """The second request's first rows see no key."""
    monkeypatch.setattr(PagedIndexer, "heads", 64)
    prefill = v4_prefill(start_v4(FAST_SWITCHES))
    batch = prefill.batch(new, [2500, 7, 2200], padded=320)
    assert torch.equal(prefill.select(batch), prefill.expected(batch))
    assert prefill.paged.groups == ([groups] if groups else [])
    assert bool(prefill.slices) != bool(groups)


def test_a_batchs_page_table_is_freed_when_the_next_begins(start_v4, v4_prefill, request):
    """SGLang can turn the garbage collector off, and a cycle would then keep GPU memory."""
    prefill = v4_prefill(start_v4(FAST_SWITCHES, verify=False))
    gc.disable()
    request.addfinalizer(gc.enable)
    prefill.select(prefill.batch([1], [2100]))
    table = weakref.ref(prefill.backend.forward_metadata.core_attn_metadata.page_table)
    assert table() is not None
    prefill.backend.init_forward_metadata(prefill.batch([1], [1]))
    assert table() is None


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
        return out

    monkeypatch.setattr(topk, "select_topk", wrong)
    prefill = v4_prefill(start_v4(FAST_SWITCHES))
    with pytest.raises(VerificationError, match=r"layer 1 top-k\[row 4, column 7\]"):
        prefill.select(prefill.batch(*MIXED))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fast": ["indexer"]}, "it needs attention in prefill graphs"),
        ({"enable_return_indexer_topk": True}, "--enable-return-indexer-topk"),
    ],
)
def test_a_selection_that_is_left_to_stock_is_named(options, cause, start_v4):
    assert cause in reasons(start_v4(**{"fast": FAST_SWITCHES} | options))["exact top-k in prefill"]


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
    batch = begin_batch(served.backend, ForwardMode.DECODE, SimpleNamespace(swa_page_indices=out))
    served.backend.forward_metadata = SimpleNamespace(indexer_metadata=plans, core_metadata=tables)
    served.indexer.use_fp4_indexer = False
    served.indexer.compute_q = lambda *_: (torch.zeros(2, 2, 128), torch.zeros(2, 2, 1))
    served.indexer(scores, scores, batch, served.backend, skip_compressor=True)
    assert torch.equal(out, select.select_topk(scores, lengths, TOP_K, page_table=pages))
    assert watcher.verifier.verified_calls == {"top-k": 1}


@pytest.mark.sglang("0.5.23")
def test_deterministic_inference_chooses_an_invariant_mhc_or_says_what_varies(resolve):
    for name in ("SGLANG_OPT_USE_FLASHINFER_MHC", "SGLANG_OPT_FUSE_MHC_POST_PRE"):
        os.environ.pop(name, None)
    assert not flags.resolved(resolve(DETERMINISTIC, CONFIGS["v4"])).disable_radix_cache
    assert flags.is_on("SGLANG_OPT_USE_FLASHINFER_MHC")
    os.environ["SGLANG_OPT_FUSE_MHC_POST_PRE"] = "1"
    with pytest.raises(ValueError, match=r"cannot honour .*SGLANG_OPT_FUSE_MHC_POST_PRE=0"):
        resolve(DETERMINISTIC, CONFIGS["v4"])

"""Stock's V4 backend, called as its layers call it, with our attention behind it."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from nsa_plugin.serving.route import WORK, Work
from sglang.srt.layers.attention.deepseek_v4_backend import DSV4AttnMetadata, DSV4Metadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from sglang.srt.models import deepseek_v4 as stock_model

from integration.wiring.served_v4 import RATIOS, SCALE, reasons
from nsa_plugin import VerificationError, counters
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import window as reference
from nsa_plugin.serving.v4 import attention, costs, graphs, route
from nsa_plugin.settings import FAST_PARTS

ROWS, HEADS, PADDED_HEADS, LENGTHS = 3, 2, 64, [5, 64, 1]
TABLES = {
    0: ("swa_page_indices", "swa_topk_lengths"),
    4: ("c4_sparse_page_indices", "c4_sparse_topk_lengths"),
    128: ("c128_page_indices", "c128_topk_lengths_clamp1"),
}
PAGE_SIZES = {0: 256, 4: 64, 128: 2}


def attend(served, ratio, arena, mode=ForwardMode.DECODE, forward=None):
    """Return the result for a batch with a row of padding, and what it should be."""
    layer, pool = served.layers[RATIOS.index(ratio)], served.runner.token_to_kv_pool
    tables, selected = object.__new__(DSV4AttnMetadata), [[] for _ in range(ROWS)]
    for own in {0, ratio}:
        cache = (pool.get_extra_key_buffer if own else pool.get_swa_key_buffer_radix)(
            layer.layer_id
        )
        page_size, tokens = PAGE_SIZES[own], arena.normal(16, 512).to(arena.device)
        places = (page_size + arena.permutation(16)).long().to(arena.device)
        reference.write_tokens(cache, page_size, places, tokens)
        slots = places[(arena.permutation(ROWS * 64) % 16).view(ROWS, 64)]
        for row, length in enumerate(LENGTHS):
            selected[row].append(reference.read_tokens(cache, page_size, slots[row, :length]))
        values = slots.int(), slots.new_tensor(LENGTHS).int()
        vars(tables).update(zip(TABLES[own], values, strict=True))
    served.backend.forward_metadata = SimpleNamespace(core_attn_metadata=tables)
    WORK.put(served.backend, Work(is_graph=False))

    q = arena.normal(ROWS + 1, PADDED_HEADS, 512).bfloat16().to(arena.device)
    q[:, HEADS:], sinks = torch.nan, arena.normal(PADDED_HEADS).to(arena.device)
    batch = SimpleNamespace(forward_mode=mode, batch_size=1, seq_lens_cpu=torch.tensor([300]))
    batch.extend_seq_lens_cpu = [ROWS]
    if fast := route.FAST.of(served.runner):
        route.ROUTE.put(served.backend, route.make_route(batch, fast))
    named = {"layer": layer, "forward_batch": batch, "compress_ratio": ratio, "attn_sink": sinks}
    out = (forward or served.backend.forward)(q=q, k=q, v=q, **named, save_kv_cache=False)
    expected = torch.zeros(ROWS + 1, HEADS, 512, dtype=torch.float64, device=arena.device)
    for row, tokens in enumerate(map(torch.cat, selected)):
        weights = (q[row, :HEADS].double() @ tokens.T * SCALE).exp()
        expected[row] = weights @ tokens / (weights.sum(1) + sinks[:HEADS].exp())[:, None]
    return out, expected


@pytest.mark.parametrize("ratio", RATIOS)
@pytest.mark.parametrize(
    ("mode", "kernel"), [(ForwardMode.TARGET_VERIFY, "gathered"), (ForwardMode.EXTEND, "union")]
)
def test_a_layer_attends_to_both_caches_with_its_own_heads(
    mode, kernel, ratio, start_v4, arena, watcher, monkeypatch
):
    monkeypatch.setattr(costs, "MIN_UNION_ROWS", ROWS)
    out, expected = attend(start_v4(FAST_PARTS), ratio, arena, mode)
    expect_close("out", out[:ROWS], expected[:ROWS], 7e-3)
    assert not out[ROWS:].any()
    assert counters.BATCHES.counts == {("attention", kernel): 1}
    assert watcher.verifier.verified_calls == {f"{kernel} attention": 1}


def test_in_a_graphs_pause_the_result_has_the_padded_heads(start_v4, arena):
    served = start_v4(FAST_PARTS)
    with enable_breakable_cuda_graph():
        out, expected = attend(served, 4, arena, ForwardMode.EXTEND)
    assert out.shape[1] == PADDED_HEADS
    expect_close("out", out[:ROWS, :HEADS], expected[:ROWS], 7e-3)


@pytest.mark.sglang("0.5.23")
def test_v41s_pause_writes_only_its_own_heads(start_v4, arena, monkeypatch):
    served = start_v4(FAST_PARTS, ratios=(0, 2, 1))
    assert "--cuda-graph-backend-prefill" in reasons(served)["prefill graphs"]

    def pause(q, forward_batch, attn_sink, **_):
        forward_batch.global_num_token_non_padded_cpu = ROWS - 1
        context, out = SimpleNamespace(forward_batch=forward_batch), torch.full_like(q, torch.nan)
        monkeypatch.setattr(graphs, "get_attn_backend", lambda: served.backend)
        monkeypatch.setattr(graphs, "get_tc_piecewise_forward_context", lambda: context)
        with enable_breakable_cuda_graph():
            stock_model.bcg_deepseek_v4_attention_with_output(q, q, out, 0, 0, attn_sink, False)
        return out

    out, expected = attend(served, 0, arena, ForwardMode.EXTEND, pause)
    expected[ROWS - 1] = 0  # it has tables, but stock counts it as padding
    expect_close("out", out[:, :HEADS], expected, 7e-3)
    assert out[:, HEADS:].isnan().all() and not reasons(served)["prefill graphs"]


def add_rings(runner):
    runner.token_to_kv_pool.request_window = MagicMock()


@pytest.mark.sglang("0.5.23")
def test_encoder_replay_keeps_stocks_pause_which_saves_the_windows(start_v4):
    served = start_v4(FAST_PARTS, ratios=(0, 2, 1), edit=add_rings)
    assert "encoder replay" in reasons(served)["prefill graphs"]
    assert graphs._GRAPHS.of(served.runner) is None and not reasons(served)["prefill attention"]


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize("edit", [None, add_rings], ids=["our pause", "stock's pause"])
def test_v41s_compressor_gets_a_slot_for_each_live_row(edit, start_v4, monkeypatch):
    served, given = start_v4(FAST_PARTS, ratios=(0, 2, 1), edit=edit), []
    backend = served.backend
    assert not reasons(served)["padding in prefill graphs"]
    kernel = "sglang.kernels.ops.attention.dsv4.low_ratio_compress.c1_decode_norm_rope_store"
    monkeypatch.setattr(kernel, lambda proj, norm, pos, slots, *_, **__: given.append(slots))
    tables, padded = object.__new__(DSV4AttnMetadata), torch.tensor([7, 8, 9, 0, 0])
    tables.raw_out_loc = tables.c1_out_loc = padded
    backend.forward_metadata = DSV4Metadata(tables, None)
    layer = MagicMock(layer_id=1, compress_ratio=1, indexer=None, freqs_cis=torch.zeros(1, 1) * 1j)
    rows = torch.zeros(3)
    backend._low_ratio_compress_fused(layer, rows, rows, rows)
    assert [slots.tolist() for slots in given] == [[7, 8, 9]] and tables.raw_out_loc is padded


@pytest.mark.parametrize("fault", ["slot", "sink"])
def test_the_verifier_finds_one_wrong_slot_or_sink(fault, start_v4, arena, monkeypatch):
    def wrong(q, recent, compressed, sinks, scale, splits, out):
        slots, sinks = compressed.slots.clone(), sinks.clone()
        if fault == "slot":
            slots[0, 0] = -1
        else:
            sinks[1] = 3
        compressed = compressed._replace(slots=slots)
        reference.window_sparse_attention(q, recent, compressed, sinks, scale, out=out)

    monkeypatch.setattr(attention, "window_sparse_attention", wrong)
    with pytest.raises(VerificationError, match=r"layer 1 attention\[row 0, column [01]\]"):
        attend(start_v4(FAST_PARTS), 4, arena)


@pytest.mark.parametrize(
    ("flags", "left", "cause"),
    [
        ({"fast": []}, "attention, the indexer and their metadata", "NSA_PLUGIN_FAST is off"),
        ({"fast": ["prefill"]}, "decode attention", "does not list decode"),
        ({"heads": 64}, "decode attention", "64 heads"),
        (
            {"edit": lambda r: vars(r).update(hisparse_coordinator=1)},
            "decode attention",
            "HiSparse",
        ),
    ],
)
def test_what_is_left_to_stock_is_named_and_reaches_it(
    flags, left, cause, start_v4, arena, monkeypatch
):
    served, reached = start_v4(**{"fast": FAST_PARTS} | flags), []
    assert cause in reasons(served)[left]

    def stocks_next_step(self, ratio):
        reached.append(ratio)
        raise NotImplementedError

    monkeypatch.setattr(DSV4AttnMetadata, "get_flashmla_metadata", stocks_next_step)
    with contextlib.suppress(NotImplementedError):
        attend(served, 4, arena)
    assert reached == [4]


@pytest.mark.parametrize(
    ("heads", "total", "union"),
    [(16, 8192, {0, 2, 4, 128}), (8, 16384, {0, 4, 128}), (16, 131072, {0, 128})],
)
def test_bands_are_for_ratios_whose_rows_share_tokens(heads, total, union, start_v4):
    lengths = {"extend_seq_lens_cpu": [8192], "seq_lens_cpu": torch.tensor([total])}
    batch = SimpleNamespace(forward_mode=ForwardMode.EXTEND, batch_size=1, **lengths)
    fast = route.FAST.of(start_v4(FAST_PARTS, heads).runner)
    assert route.make_route(batch, fast).union == union

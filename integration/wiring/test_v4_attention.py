"""Stock's V4 backend, called as its layers call it, with our attention behind it."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from sglang.srt.layers.attention.deepseek_v4_backend import (
    DeepseekV4AttnBackend,
    DSV4AttnMetadata,
    DSV4Metadata,
)
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    enable_breakable_cuda_graph,
)
from torch.utils._python_dispatch import TorchDispatchMode

from integration.wiring.recorded_graph import attend_in_break
from integration.wiring.served_v4 import RATIOS, SCALE, reasons
from nsa_plugin import VerificationError, counters
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import window as reference
from nsa_plugin.serving.v4 import attention, costs
from nsa_plugin.settings import FAST_SWITCHES

ROWS, HEADS, PADDED_HEADS, LENGTHS = 3, 2, 64, [5, 64, 1]
TABLES = {
    0: ("swa_page_indices", "swa_topk_lengths"),
    4: ("c4_sparse_page_indices", "c4_sparse_topk_lengths"),
    128: ("c128_page_indices", "c128_topk_lengths_clamp1"),
}
PAGE_SIZES = {0: 256, 4: 64, 128: 2}
V41_RATIOS, IN_GRAPHS = (0, 2, 1), "attention in prefill graphs"


def begin_batch(backend, mode, tables, total=300):
    """Begin a batch of one request, for which stock would build `tables`."""
    batch = SimpleNamespace(forward_mode=mode, batch_size=1, seq_lens_cpu=torch.tensor([total]))
    batch.extend_seq_lens_cpu = [len(tables.swa_page_indices)]
    metadata = DSV4Metadata(tables, None)
    with patch.object(DeepseekV4AttnBackend, "_build_forward_metadata", return_value=metadata):
        backend.forward_metadata = backend._build_forward_metadata(batch)
    return batch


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
    batch = begin_batch(served.backend, mode, tables)

    q = arena.normal(ROWS + 1, PADDED_HEADS, 512).bfloat16().to(arena.device)
    q[:, HEADS:], sinks = torch.nan, arena.normal(PADDED_HEADS).to(arena.device)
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
    out, expected = attend(start_v4(FAST_SWITCHES), ratio, arena, mode)
    expect_close("out", out[:ROWS], expected[:ROWS], 7e-3)
    assert not out[ROWS:].any()
    assert counters.BATCHES.counts == {("attention", kernel): 1}
    assert watcher.verifier.verified_calls == {f"{kernel} attention": 1}


def test_in_stocks_graph_break_the_result_has_the_padded_heads(start_v4, arena):
    served = start_v4(FAST_SWITCHES)
    with enable_breakable_cuda_graph():
        out, expected = attend(served, 4, arena, ForwardMode.EXTEND)
    assert out.shape[1] == PADDED_HEADS
    expect_close("out", out[:ROWS, :HEADS], expected[:ROWS], 7e-3)


@pytest.mark.sglang("0.5.23")
@pytest.mark.parametrize("small_rows", [ROWS + 1, ROWS], ids=["small graph", "large graph"])
def test_v41s_graph_break_writes_only_its_own_heads(small_rows, start_v4, arena, monkeypatch):
    monkeypatch.setattr(costs, "MAX_CAPTURED_QUERY_ROWS", small_rows)
    served = start_v4(FAST_SWITCHES, ratios=V41_RATIOS)
    assert IN_GRAPHS not in reasons(served), "no graph has been captured"

    def in_break(q, forward_batch, attn_sink, **_):
        forward_batch.global_num_token_non_padded_cpu = ROWS - 1
        out = torch.full_like(q, torch.nan)
        attend_in_break(served.backend, forward_batch, q, out, 0, 0, attn_sink)
        return out

    out, expected = attend(served, 0, arena, ForwardMode.EXTEND, in_break)
    expected[ROWS - 1] = 0  # it has tables, but stock counts it as padding
    expect_close("out", out[:, :HEADS], expected, 7e-3)
    assert out[:, HEADS:].isnan().all() and not reasons(served)[IN_GRAPHS]


class OperatorNames(TorchDispatchMode):
    """Notes operators, and runs none. Stock's break is one, and has no form for the CPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())


def add_rings(runner):
    runner.token_to_kv_pool.request_window = MagicMock()


ENCODER_REPLAY = {"edit": add_rings, "enable_encoder_swa_bounded_replay": True}


@pytest.mark.sglang("0.5.23")
def test_encoder_replay_keeps_stocks_graph_break_which_saves_the_windows(start_v4):
    start_v4(FAST_SWITCHES, ratios=V41_RATIOS)  # another model has put our break in place
    served = start_v4(FAST_SWITCHES, ratios=V41_RATIOS, **ENCODER_REPLAY)
    assert "encoder replay" in reasons(served)[IN_GRAPHS]
    assert not reasons(served)["prefill attention"]
    batch, q = SimpleNamespace(forward_mode=ForwardMode.EXTEND), torch.ones(1, PADDED_HEADS, 512)
    with OperatorNames() as operators:
        attend_in_break(served.backend, batch, q, q, 0, 0, q)
    assert operators.names == ["sglang::deepseek_v4_attention_with_output"]


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize(
    "options",
    [
        {"fast": FAST_SWITCHES},
        {"fast": FAST_SWITCHES, **ENCODER_REPLAY},
        {"fast": ["decode"]},
        {"fast": []},
    ],
    ids=["our break", "stock's break", "only decode", "no fast path"],
)
def test_v41s_compressor_gets_a_slot_for_each_live_row(options, start_v4, monkeypatch):
    served, given = start_v4(ratios=V41_RATIOS, **options), []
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
        attend(start_v4(FAST_SWITCHES), 4, arena)


@pytest.mark.parametrize(
    ("flags", "left", "cause"),
    [
        ({"fast": []}, "decode attention", "NSA_PLUGIN_FAST is off"),
        ({"fast": ["prefill"]}, "decode attention", "does not list decode"),
        ({"heads": 64}, "decode attention", "64 heads"),
        ({"enable_hisparse": True}, "decode attention", "HiSparse"),
    ],
)
def test_what_is_left_to_stock_is_named_and_reaches_it(
    flags, left, cause, start_v4, arena, monkeypatch
):
    served, reached = start_v4(**{"fast": FAST_SWITCHES} | flags), []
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
def test_unions_are_for_ratios_whose_rows_share_tokens(heads, total, union, start_v4, monkeypatch):
    served, kernels, ratios = start_v4(FAST_SWITCHES, heads, verify=False), [], (0, 1, 2, 4, 128)
    for name in ("window_prefill_attention", "window_sparse_attention"):
        monkeypatch.setattr(attention, name, lambda *_, name=name, **__: kernels.append(name))
    q, tables = torch.empty(costs.MIN_UNION_ROWS, heads, 512), object.__new__(DSV4AttnMetadata)
    names = [name for pair in TABLES.values() for name in pair]
    names += [name.replace("c4", low) for name in TABLES[4] for low in ("c1", "c2")]
    vars(tables).update(dict.fromkeys(names, q[:, 0]))
    batch = begin_batch(served.backend, ForwardMode.EXTEND, tables, total)
    for ratio in ratios:
        served.backend.forward(q, q, q, served.layers[1], batch, ratio, False, q[0, :, 0])
    served_by = zip(ratios, kernels, strict=True)
    assert {ratio for ratio, name in served_by if name == "window_prefill_attention"} == union

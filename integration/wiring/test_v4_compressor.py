"""Which of DeepSeek-V4's steps reach our compressor from stock's, and what the status says."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.attention import dsv4
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.dsv4.compressor import Compressor
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from integration.wiring.served_v4 import RATIOS, reasons
from integration.wiring.test_v4_attention import ROWS, attend, begin_batch
from nsa_plugin.check.arena import expect_close
from nsa_plugin.serving.v4 import compressor as ours
from nsa_plugin.settings import FAST_SWITCHES

CONFIG = SimpleNamespace(hidden_size=16, qk_rope_head_dim=64, rms_norm_eps=1e-6)


def class_with(method):
    """Return the class from which stock's backend gets a method."""
    return next(each for each in DeepseekV4AttnBackend.__mro__ if method in vars(each))


@pytest.fixture
def calls(monkeypatch):
    """Return a list of (who compressed, the arguments)."""
    calls = []

    def by_stock(original, **call):
        calls.append(("stock", call))

    def by_us(kv_score, state, groups, writes, ape, gain, freqs_cis, out_loc, cache, **named):
        calls.append(("ours", locals() | named))

    name = "_forward_compress_all_in_one"
    by_stock.__wrapped__ = getattr(DeepseekV4AttnBackend, name)  # for its seam
    monkeypatch.setattr(class_with(name), name, by_stock)
    monkeypatch.setattr(ours, "compress_into_cache", by_us)
    return calls


def compress(served, ratio, tokens=1, in_indexer=False, mode=ForwardMode.EXTEND):
    """Enter where a layer does, with stock's compressor and plan."""
    head = 128 if in_indexer else 512
    compressor = Compressor(CONFIG, RATIOS.index(ratio), in_indexer, torch.ones(1), ratio, head)
    width = compressor.wkv_gate.weight.shape[0]
    compressor.compute_kv_score = lambda x, batch: torch.empty(1, width).expand(tokens, -1)
    rows = torch.zeros(1, 16, dtype=torch.uint8)
    plan = dsv4.CompressorPrefillPlan(ratio, rows, rows[:, :8])
    batch = begin_batch(served.backend, mode, SimpleNamespace(swa_page_indices=range(tokens)))
    served.backend.forward_metadata = SimpleNamespace(
        **{f"c{ratio}_compress_metadata": plan},
        core_metadata=SimpleNamespace(**{f"c{ratio}_out_loc": torch.zeros(tokens).long()}),
    )
    served.backend.forward_core_compressor(None, batch, compressor.layer_id, compressor)


@pytest.mark.parametrize(
    ("ratio", "tokens", "in_indexer", "page_size"),
    [(4, 1, False, 64), (4, 8193, True, 64), (128, 1, False, 2), (128, 8192, False, 2)],
)
def test_a_step_reaches_our_compressor_with_its_layers_cache(
    ratio, tokens, in_indexer, page_size, start_v4, calls
):
    """The live comparison with stock would also pass if stock served one of the ratios."""
    served = start_v4()
    compress(served, ratio, tokens, in_indexer)
    ((who, call),), pool = calls, served.runner.token_to_kv_pool
    read = pool.get_index_k_with_scale_buffer if in_indexer else pool.get_extra_key_buffer
    assert (who, call["ratio"], call["page_size"]) == ("ours", ratio, page_size)
    assert call["cache"].data_ptr() == read(RATIOS.index(ratio)).data_ptr()
    assert served.runtime.status()["batches"] == {"compressor fused": 1}
    assert [name for name, reason in reasons(served).items() if not reason] == ["fused compressor"]


def test_a_long_step_at_ratio_128_goes_to_stock(start_v4, calls):
    served = start_v4()
    compress(served, 128, 8193)
    assert [who for who, _ in calls] == ["stock"]
    assert served.runtime.status()["batches"] == {"compressor stock": 1}


def test_a_prefill_graphs_replay_counts_the_compressor_that_it_captured(
    start_v4, v4_prefill, calls
):
    served = start_v4(FAST_SWITCHES)
    prefill, backend = v4_prefill(served), served.backend
    batch = prefill.batch([4], [4])
    captured = backend.init_forward_metadata_for_breakable_cuda_graph_capture(batch)
    compress(served, 4)
    before = served.runtime.status()["batches"]["compressor fused"]
    backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(captured, batch)
    assert served.runtime.status()["batches"] == {"compressor fused": before + 1}


def test_without_its_seam_only_the_compressor_is_left_to_stock(
    start_v4, v4_prefill, calls, arena, monkeypatch
):
    whole, name = reasons(start_v4(FAST_SWITCHES)), "_get_paged_compress_metadata"
    monkeypatch.delattr(class_with(name), name)
    served = start_v4(FAST_SWITCHES)
    changed = {key: reason for key, reason in reasons(served).items() if whole[key] != reason}
    assert changed.keys() == {"fused compressor"}
    assert "has no" in changed["fused compressor"] and name in changed["fused compressor"]

    compress(served, 4)
    assert [who for who, _ in calls] == ["stock"]
    out, expected = attend(served, 4, arena)
    expect_close("out", out[:ROWS], expected[:ROWS], 7e-3)
    prefill = v4_prefill(served)
    batch = prefill.batch([3], [2055])
    assert torch.equal(prefill.select(batch), prefill.expected(batch))
    counted = {"compressor stock": 1, "attention gathered": 1, "top-k exact": 1}
    assert served.runtime.status()["batches"] == counted


@pytest.mark.parametrize("variant", ["use_fp4_indexer", "bf16_store", "fp8_2buff"])
def test_cache_formats_that_we_do_not_write_go_to_stock(variant, start_v4, calls, caplog):
    served, foreign = start_v4(), {"compress_ratio": 4, variant: True}
    for _ in range(2):
        served.backend._forward_compress_all_in_one(**foreign)
    assert calls == [("stock", foreign)] * 2
    assert caplog.text.count("left to stock: the") == 1
    assert all(reasons(served).values())


def test_online_compression_goes_to_stock(start_v4, calls):
    with contextlib.ExitStack() as stack:  # stock's pool is built without the variable
        online = envs.SGLANG_OPT_USE_ONLINE_COMPRESS.override(True)
        served = start_v4(edit=lambda runner: stack.enter_context(online))
    compress(served, 128)
    assert [who for who, _ in calls] == ["stock"]
    assert reasons(served)["online ratio-128 compression"]


def test_with_v41s_ratios_no_compressor_is_active(start_v4):
    left = reasons(start_v4(ratios=(0, 1, 2, 0)))
    assert "ratios 1 and 2" in left["the compressor"]
    assert {name for name, reason in left.items() if not reason} <= {"padding in prefill graphs"}


@pytest.mark.parametrize(("mode", "is_disjoint"), [("static", True), ("compact", False)])
def test_a_ragged_verify_step_reads_the_ring_before_it_writes(mode, is_disjoint, start_v4, calls):
    with envs.SGLANG_RAGGED_VERIFY_MODE.override(mode):
        served = start_v4()
    compress(served, 4, 32, mode=ForwardMode.TARGET_VERIFY)
    assert [call["disjoint"] for _, call in calls] == [is_disjoint]

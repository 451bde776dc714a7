"""Which of DeepSeek-V4's steps reach our compressor, and what its adapter says of that."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

from nsa_plugin.serving import log
from nsa_plugin.serving.v4 import backend as v4
from nsa_plugin.serving.v4.adapter import V4Adapter
from nsa_plugin.settings import Settings


def serve(ratios=(0, 4, 128)):
    """Return an adapter, and the backend that it was given."""
    log.warn_once.cache_clear()
    backend = object.__new__(DeepseekV4AttnBackend)
    backend.device, backend.speculative_num_draft_tokens = "cpu", None
    backend.enable_deepseek_v4_fp4_indexer = False
    config = SimpleNamespace(hf_config=SimpleNamespace(compress_ratios=ratios))
    adapter = V4Adapter(Settings.from_env(), None, selected=True)
    adapter.serve(backend, SimpleNamespace(model_config=config), "target")
    return adapter, backend


def features(adapter, active):
    return [report.feature for report in adapter.reports() if report.active == active]


@pytest.fixture
def stock_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(
        DeepseekV4AttnBackend, "_forward_compress_all_in_one", lambda _, **call: calls.append(call)
    )
    return calls


@pytest.mark.parametrize("variant", ["use_fp4_indexer", "bf16_store", "fp8_2buff"])
def test_cache_formats_that_we_do_not_write_go_to_stock(variant, stock_calls, caplog):
    adapter, backend = serve()
    foreign = {"compress_ratio": 4, variant: True}
    long = {"compress_ratio": 128, "kv_score_input": range(8193)}
    for call in (foreign, foreign, long):
        backend._forward_compress_all_in_one(**call)
    assert stock_calls == [foreign, foreign, long]
    assert caplog.text.count("left to stock: the") == 1
    assert features(adapter, active=True) == []


def test_online_compression_goes_to_stock(stock_calls):
    with envs.SGLANG_OPT_USE_ONLINE_COMPRESS.override(True):
        adapter, backend = serve()
    short = {"compress_ratio": 128, "kv_score_input": range(1)}
    backend._forward_compress_all_in_one(**short)
    assert stock_calls == [short]
    assert "online ratio-128 compression" in features(adapter, active=False)


@pytest.mark.parametrize(("ratio", "tokens"), [(4, 1), (4, 8193), (128, 1), (128, 8192)])
def test_every_other_step_reaches_our_compressor(ratio, tokens, monkeypatch):
    """The live comparison with stock would also pass if stock served one of the ratios."""
    ratios = []
    monkeypatch.setattr(v4, "compress_into_cache", lambda *_, ratio, **__: ratios.append(ratio))
    adapter, backend = serve()
    backend._step, backend._get_paged_compress_metadata = (MagicMock(), 0), MagicMock()
    names = "kv_score_buffer ape norm freqs_cis_cache kv_cache page_size out_loc"
    call = dict.fromkeys(names.split(), MagicMock()) | {"kv_score_input": torch.empty(tokens, 1)}
    backend._forward_compress_all_in_one(compress_ratio=ratio, **call)
    assert ratios == [ratio]
    assert type(backend).__name__ == "PluginV4Backend"
    assert features(adapter, active=True) == ["fused compressor"]


def test_with_v41s_ratios_nothing_is_active():
    adapter, _ = serve(ratios=(0, 1, 2, 0))
    assert features(adapter, active=True) == []
    assert {"ratio 1", "ratio 2"} <= set(features(adapter, active=False))


@pytest.mark.parametrize(("mode", "is_disjoint"), [("static", True), ("compact", False)])
def test_a_ragged_verify_step_reads_the_ring_before_it_writes(mode, is_disjoint, monkeypatch):
    calls = []
    monkeypatch.setattr(v4, "compress_into_cache", lambda *_, **named: calls.append(named))
    with envs.SGLANG_RAGGED_VERIFY_MODE.override(mode):
        _, backend = serve()
    backend._step = (MagicMock(**{"forward_mode.is_target_verify.return_value": True}), 0)
    backend._get_paged_compress_metadata = lambda ratio: MagicMock(is_decode=False)
    names = "kv_score_buffer ape norm freqs_cis_cache kv_cache page_size out_loc"
    call = dict.fromkeys(names.split(), MagicMock()) | {"kv_score_input": torch.empty(32, 1)}
    backend._forward_compress_all_in_one(compress_ratio=4, **call)
    assert [named["disjoint"] for named in calls] == [is_disjoint]

"""The start-up log and /server_info say what runs, and only that."""

import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend as stock
from sglang.srt.managers.scheduler import Scheduler

from nsa_plugin import Mode
from nsa_plugin.serving.dsa import adapter
from nsa_plugin.serving.dsa.stock import BACKEND
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.runtime import runtime
from nsa_plugin.serving.stock import seam


@pytest.fixture
def line(caplog):
    """Return a function that ends the scheduler's start-up, and gives the one record logged."""

    def finish_start_up():
        caplog.clear()
        with caplog.at_level(logging.INFO, "nsa_plugin"):
            assert Scheduler.get_init_info(MagicMock())["status"] == "ready"
        (record,) = [record for record in caplog.records if record.name == "nsa_plugin"]
        return record

    return finish_start_up


def active():
    return [report["feature"] for report in runtime().status()["features"] if report["active"]]


def break_a_seam(monkeypatch, name):
    feature = getattr(adapter, name)
    monkeypatch.setattr(seam, "DECLARED", [])
    gone = seam.reads(f"{BACKEND}.gone", "For a test.")
    monkeypatch.setattr(adapter, name, Feature(feature.name, (*feature.seams, gone)))


def test_the_log_gives_each_feature_a_line(start, line):
    start(3)
    assert active() == ["fused replay metadata", "no token table", "draft steps share buffers"]
    first, *others = line().message.splitlines()
    assert re.fullmatch(r"nsa_plugin active on SGLang [\d.]+: verifier on", first)
    assert others[:3] == [f"  active: {feature}" for feature in active()]
    assert others[-1] == "  left to stock: attention and the indexer (NSA_PLUGIN_FAST is off)"


def test_the_released_keys_and_class_names(start):
    start(3).round([100], 4)
    assert runtime().status().items() >= {"token_table_bytes": 0, "replays": 3}.items()
    assert runtime().status()["verified"] == {"draft": 1, "target_verify": 1, "draft_extend": 1}
    assert runtime().status()["backends"] == {
        "target": "PluginBackend",
        "draft": "PluginDraftBackend",
        "draft_extend": "PluginBackend",
    }


def test_without_graphs_nothing_is_active_and_a_warning_says_so(start, line):
    """As with decode graphs disabled, and on a disaggregated prefill node."""
    start(3, sizes=())
    record = line()
    assert (record.levelname, active()) == ("WARNING", [])
    assert "nothing of it is active" in record.message
    assert "no decode CUDA graph was captured" in record.message
    assert runtime().status()["verifier"].startswith("idle")


def test_an_audit_of_stock_claims_no_feature(start, line):
    start(3, selected=False)
    assert "audits stock's metadata: verifier on" in line().message
    assert active() == []


@pytest.mark.parametrize(
    ("attribute", "value", "feature"),
    [
        ("dsa_index_kpool", 4, "pooled index keys"),
        ("dcp_size", 2, "decode context parallelism"),
        ("_kv_shard_pool", object(), "a sharded KV cache"),
        ("runner_ids", SimpleNamespace(reads_are_translated=True), "translated KV page ids"),
    ],
)
def test_other_layouts_are_left_to_stock_and_named(attribute, value, feature, start, line):
    runner = start(0).runner
    runtime().adapters.clear()
    backend = stock.DeepseekSparseAttnBackend(runner)
    setattr(backend, attribute, value)
    runtime().serve(adapter.DsaAdapter, backend, runner)
    assert type(backend) is stock.DeepseekSparseAttnBackend
    record = line()
    assert record.levelname == "WARNING" and f"the target backend ({feature})" in record.message


def test_a_missing_seam_costs_a_default_feature_alone(start, monkeypatch, caplog):
    break_a_seam(monkeypatch, "SLOT_GATHERING")
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        served = start(0, sizes=(2,), width=600)
    served.round([500, 3])
    assert "has no sglang.srt.layers.attention.dsa_backend.Deep" in caplog.text
    assert active() == ["fused replay metadata"]
    assert served.backends[Mode.DECODE].forward_metadata.page_table_1 is not None


def test_without_the_drafts_seams_the_target_is_still_ours(start, monkeypatch):
    break_a_seam(monkeypatch, "DRAFT_METADATA")
    start(3, sizes=(), all_taken=False)
    assert runtime().status()["backends"] == {
        "target": "PluginBackend",
        "draft": "DeepseekSparseAttnMultiStepBackend",
        "draft_extend": "DeepseekSparseAttnBackend",
    }


def test_a_missing_seam_stops_a_feature_that_was_asked_for(start, monkeypatch):
    break_a_seam(monkeypatch, "REPLAY_METADATA")
    start(0, sizes=(), verify=False, all_taken=False)
    with pytest.raises(RuntimeError, match=r"NSA_PLUGIN_VERIFY needs .*Backend\.gone"):
        start(0, verify=True)


def test_check_runs_its_kernels_after_sglang_has_imported_triton():
    command = [sys.executable, "-m", "nsa_plugin", "check", "--op", "gather_kv_slots"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert re.search(r"SGLang sees the plugin +yes.*5/5.*PASSED", result.stdout, re.DOTALL)

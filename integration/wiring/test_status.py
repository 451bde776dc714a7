"""The start-up log and /server_info say what runs, and only that."""

import json
import logging
import os
import re
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from packaging.version import Version
from prometheus_client import REGISTRY
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend as stock
from sglang.srt.managers.scheduler import Scheduler

from integration.wiring.served import start_runtime
from nsa_plugin import Mode, counters
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa.graphs import ScoreBudget
from nsa_plugin.serving.dsa.metadata.draft import DraftMetadata
from nsa_plugin.serving.dsa.metadata.slots import SlotGathering
from nsa_plugin.serving.stock import release, seam
from nsa_plugin.serving.verifier import graphs
from nsa_plugin.settings import Settings
from nsa_plugin.status.health import Health, Verdict
from nsa_plugin.verify import origin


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


def status():
    return runtime.current.status()


def active():
    return [report["feature"] for report in status()["features"] if report["active"]]


def break_a_seam(monkeypatch, owner, name="seams"):
    monkeypatch.setattr(seam, "DECLARED", [])
    gone = seam.reads(f"{stock.__name__}.gone", "For a test.")
    monkeypatch.setattr(owner, name, (*getattr(owner, name), gone))


def test_the_log_gives_the_version_and_each_active_feature_a_line(start, line):
    start(3)
    assert active() == ["fused replay metadata", "draft steps share buffers"]
    first, *others = line().message.splitlines()
    own = re.escape(version("nsa-plugin"))
    assert re.fullmatch(
        rf"nsa_plugin active on SGLang [\d.]+: the fast path is off: NSA_PLUGIN_FAST is off "
        rf"\(plugin {own}, verifier on\)",
        first,
    )
    assert others[:2] == [f"  active: {feature}" for feature in active()]
    (left,) = others[2:]
    assert re.fullmatch(r"  left to stock: .*decode attention.* \(NSA_PLUGIN_FAST is off\)", left)


@pytest.mark.parametrize(
    ("dtype", "level", "first"),
    [
        (torch.bfloat16, "INFO", "the fast path is on (plugin"),
        (
            torch.half,
            "WARNING",
            "the fast path is off: the model runs in torch.float16",
        ),
    ],
)
def test_the_first_line_says_whether_the_fast_path_is_on(
    dtype, level, first, start_fast, line, monkeypatch
):
    monkeypatch.setattr(ScoreBudget, "after_capture", lambda self: None)  # it asks the GPU
    start_fast(edit=lambda runner: setattr(runner.model_config, "dtype", dtype))
    record = line()
    assert record.levelname == level
    assert record.message.startswith(f"nsa_plugin active on SGLang {release.SGLANG}: {first}")


def test_the_command_and_the_gauges_show_a_workers_status(start, line, monkeypatch):
    monkeypatch.setattr(counters, "TALLIES", ())  # Prometheus takes each name once in a process
    served = start(3, enable_metrics=True)
    line()

    def gauge(name, **labels):
        return REGISTRY.get_sample_value(f"nsa_plugin:{name}", origin.worker() | labels)

    def verdict():
        reply = {"version": "1", "internal_states": [{"nsa_plugin": status()}]}
        return Health.of(json.loads(json.dumps(reply))).verdict

    assert gauge("info", version=version("nsa-plugin"), sglang=str(release.SGLANG)) == 1
    assert [gauge(name) for name in ("selected", "fast_path", "verifier_interval")] == [1, 0, 1]
    assert gauge("feature_active", feature="fused replay metadata") == 1
    assert gauge("feature_active", feature="decode attention") == 0
    assert (gauge("verifier_findings"), verdict()) == (0, Verdict.FAST_PATH_OFF)
    with pytest.raises(ZeroDivisionError):
        served.verifier.check_call("broken", lambda: 1 / 0)
    assert (gauge("verifier_findings"), verdict()) == (1, Verdict.FINDINGS)


def test_the_keys_that_the_manual_names(start):
    start(3).round([100], 4)
    expected = {"token_table_bytes": 0, "replays": 3, "fast": False, "mismatches": 0}
    assert status().items() >= (expected | {"version": version("nsa-plugin")}).items()
    assert status()["verified"] == {"draft": 1, "target_verify": 1, "draft_extend": 1}
    assert status()["backends"].keys() == {"target", "draft", "draft_extend"}


def test_without_graphs_nothing_is_active_and_a_warning_says_so(start, line):
    """As with decode graphs disabled, and on a disaggregated prefill node."""
    start(3, sizes=())
    record = line()
    assert (record.levelname, active()) == ("WARNING", [])
    assert record.message.startswith("nsa_plugin not active on SGLang")
    assert "the fast path is off, and nothing else is active" in record.message
    assert "no decode CUDA graph was captured" in record.message
    assert status()["verifier"].startswith("idle")


def test_an_audit_of_stock_claims_no_feature(start, line):
    start(3, selected=False)
    assert re.search("fast path is off: .* audits SGLang's own .* verifier on", line().message)
    assert active() == []


@pytest.mark.parametrize(
    ("is_ours", "action", "stops"),
    [(True, "", True), (False, "", False), (False, "stop", True), (True, "warn", False)],
)
def test_by_default_a_mismatch_stops_only_our_backend(is_ours, action, stops, monkeypatch):
    monkeypatch.setattr(graphs, "GraphWatcher", lambda verifier: verifier)
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "1")
    monkeypatch.setenv("NSA_PLUGIN_ON_MISMATCH", action)
    assert graphs.start_watcher(Settings.from_env(), is_ours).stop_on_mismatch is stops


def test_a_verifier_that_cannot_run_stops_only_our_backend(monkeypatch, caplog):
    break_a_seam(monkeypatch, graphs, "SEAMS")
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "1")
    assert graphs.start_watcher(Settings.from_env(), is_selected=False) is None
    assert "the verifier is off" in caplog.text
    with pytest.raises(RuntimeError, match=r"NSA_PLUGIN_VERIFY needs .*\.gone"):
        graphs.start_watcher(Settings.from_env(), is_selected=True)


def test_an_unfamiliar_sglang_is_announced(start, monkeypatch, caplog):
    monkeypatch.setattr(release, "SGLANG", Version("9.9.9"))
    start(0, sizes=())
    assert "no server has been run on SGLang 9.9.9" in caplog.text


@pytest.mark.parametrize(
    ("attribute", "value", "feature"),
    [
        ("dsa_index_kpool", 4, "its index keys are pooled"),
        ("dcp_size", 2, "decode context parallelism"),
        ("_kv_shard_pool", object(), "a sharded KV cache"),
        ("runner_ids", SimpleNamespace(reads_are_translated=True), "translated KV page ids"),
    ],
)
def test_other_layouts_are_left_to_stock_and_named(
    attribute, value, feature, start, line, monkeypatch
):
    runner = start(0).runner
    backend = stock.DeepseekSparseAttnBackend(runner)
    setattr(backend, attribute, value)
    fresh = start_runtime(monkeypatch, runner, Settings.from_env(), None)
    fresh.serve(lambda: backend, runner, "target")
    assert type(backend) is stock.DeepseekSparseAttnBackend
    record = line()
    assert record.levelname == "WARNING" and f"the target backend ({feature})" in record.message


def test_without_its_seam_slots_come_from_stocks_table(start, monkeypatch, caplog):
    break_a_seam(monkeypatch, SlotGathering)
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        served = start(0, sizes=(2,), width=600)
    served.round([500, 3])
    assert "has no sglang.srt.layers.attention.dsa_backend.gone" in caplog.text
    assert active() == ["fused replay metadata"]
    assert served.backends[Mode.DECODE].forward_metadata.page_table_1 is not None


def test_without_the_draft_steps_seams_their_metadata_is_stocks(start, monkeypatch):
    break_a_seam(monkeypatch, DraftMetadata)
    served = start(3, all_taken=False, verify=False)
    assert active() == ["fused replay metadata"]
    assert type(served.backends[Mode.DECODE]) is stock.DeepseekSparseAttnMultiStepBackend
    served.round([100, 700], 4)


@pytest.mark.parametrize(
    ("outer", "inner", "is_fast"),
    [
        ("DeepseekV32ForCausalLM", None, True),
        ("GlmMoeDsaForCausalLM", None, True),
        ("LongcatFlashForCausalLM", None, False),
        pytest.param(
            "PixtralForConditionalGeneration",
            "MistralLarge4ForCausalLM",
            False,
            marks=pytest.mark.sglang("1.0.1"),
        ),
    ],
)
def test_only_architectures_with_a_test_get_the_fast_path(outer, inner, is_fast, start_fast):
    def rename(runner):
        config = runner.model_config
        config.hf_config.architectures = [outer]
        if inner:
            config.hf_text_config = SimpleNamespace(
                **vars(config.hf_config) | {"architectures": [inner]}
            )
            config.hf_config.text_config = config.hf_text_config
            del config.hf_config.index_topk

    start_fast(edit=rename, sizes=())
    reasons = {report["reason"] for report in status()["features"]}
    assert status()["fast"] == is_fast
    assert (f"the fast path has not been tested with {inner or outer}" in reasons) != is_fast


@pytest.mark.parametrize("has_glue", [False, True])
def test_eager_replays_under_the_glue_graph_are_left_to_stock(has_glue, start_fast, monkeypatch):
    glue = SimpleNamespace(get=lambda: has_glue)
    monkeypatch.setattr(envs, "SGLANG_ENABLE_METADATA_GLUE_GRAPH", glue, False)
    start_fast(sizes=(), debug_cuda_graph=True)
    assert status()["fast"] != has_glue
    assert any("glue graph" in report["reason"] for report in status()["features"]) == has_glue


def test_check_runs_its_kernels_after_sglang_has_imported_triton():
    command = [sys.executable, "-m", "nsa_plugin", "check", "--op", "gather_kv_slots"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    verdict = "INCOMPLETE" if "since none is visible" in result.stdout else "PASSED"
    assert re.search(rf"SGLang sees the plugin +yes.*5/5.*{verdict}", result.stdout, re.DOTALL)

"""DeepSeek-V3.2 and GLM in real servers: the plugin beside stock, mostly without the fast path."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from integration.live.traffic import (
    NO_FAST_PATH,
    VERIFY,
    accepting,
    answers,
    assert_every_replay_verified,
    assert_nothing_found,
    assert_served_by_plugin,
    past_topk,
    prompt,
    tokens,
    under_topk,
)
from nsa_plugin.local_server.server import BF16, BF16_DEFAULT, FP8, eagle

pytestmark = pytest.mark.gpu
EAGLE_KINDS = ("draft", "target_verify", "draft_extend")


@pytest.mark.parametrize(
    ("arch", "flags", "env"),
    [
        pytest.param("v32", BF16, {}, id="plain"),
        pytest.param("v32", f"{BF16_DEFAULT} {eagle(3)}", accepting(3), id="fa3"),
        pytest.param("glm-shared", f"{BF16_DEFAULT} {eagle(3)}", accepting(3), id="index-sharing"),
        pytest.param("v32", f"{FP8} {eagle(3)}", accepting(3), id="3-steps-fp8"),
        pytest.param("v32", f"{BF16} {eagle(5)}", accepting(4), id="5-steps-bf16"),
        pytest.param(
            "glm",
            f"{FP8} {eagle(4)}",
            accepting(5) | {"NSA_PLUGIN_SHARE_STEPS": "0"},
            id="4-unshared",
        ),
        pytest.param("v32", f"{BF16} {eagle(2)}", {"SGLANG_DSA_FUSE_TOPK": "0"}, id="unfused-topk"),
    ],
)
def test_parity_with_stock(arch, flags, env, serve):
    stock, ours = (
        serve("dsa", flags, arch, **env),
        serve("nsa_plugin", flags, arch, **env, **NO_FAST_PATH, **VERIFY),
    )
    expected = under_topk(stock)
    assert under_topk(ours) == expected
    assert len({token for own in tokens(expected) for token in own}) > 100
    assert tokens(past_topk(ours)) == tokens(past_topk(stock))

    speculates = "EAGLE" in flags
    assert_every_replay_verified(ours, EAGLE_KINDS if speculates else ["decode"])
    status = ours.state()["nsa_plugin"]
    assert status["token_table_bytes"] == 0
    assert_served_by_plugin(ours)
    assert ({"draft", "draft_extend"} <= set(status["backends"])) == speculates
    assert ours.output().count(f"verifier on, plugin version {version('nsa-plugin')}") == 1
    assert "nsa_plugin: left to stock" not in ours.output(), "as when our schedules differ"
    assert "nsa_plugin" not in stock.state()


def test_parity_under_breakable_prefill_graphs(serve):
    flags = f"{FP8} {eagle(3)} --cuda-graph-bs-prefill 64 512"
    flags += " --cuda-graph-backend-prefill breakable"
    stock, ours = serve("dsa", flags), serve("nsa_plugin", flags, **NO_FAST_PATH, **VERIFY)
    assert under_topk(ours) == under_topk(stock)
    status = ours.state()["nsa_plugin"]
    assert_served_by_plugin(ours)
    assert min(status["verified"][kind] for kind in EAGLE_KINDS) > 20


def test_parity_under_the_metadata_glue_graph(serve):
    """From SGLang 0.5.23 on, the refresh is itself captured. Before, this is the default path."""
    env = accepting(2) | {"SGLANG_ENABLE_METADATA_GLUE_GRAPH": "1"}
    stock = serve("dsa", f"{FP8} {eagle(3)}", **env)
    ours = serve("nsa_plugin", f"{FP8} {eagle(3)}", **env, **NO_FAST_PATH)
    assert under_topk(ours) == under_topk(stock)
    assert_served_by_plugin(ours)


def test_one_corrupted_entry_breaks_parity_and_the_verifier_names_it(serve, tmp_path):
    stock = serve("dsa", BF16)
    unwatched = serve("nsa_plugin", BF16, PROBE_FAULT="page", **NO_FAST_PATH)
    watched = serve("nsa_plugin", BF16, PROBE_FAULT="page", **NO_FAST_PATH, **VERIFY)
    assert tokens(under_topk(unwatched)) != tokens(under_topk(stock))
    assert_served_by_plugin(unwatched)
    assert_served_by_plugin(watched)

    with pytest.raises(ChildProcessError):
        answers(watched, [prompt(300, 0)], [8])
    report = re.search(r"VerificationError: (.*)\. Reproduce with", watched.output())[1]
    assert re.fullmatch(
        r"mode decode, batch size 1, draft step none: "
        r"page_table\[row 0, column 1\] expected \d+, actual \d+; 1 entry differs",
        report,
    )
    (dump,) = tmp_path.glob("*.safetensors")
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "nsa_plugin", "replay", dump]
    assert f"Reproduced: {report}" in subprocess.run(command, capture_output=True, text=True).stdout


def test_an_audit_of_stock_finds_nothing_at_3_steps(serve):
    stock = serve("dsa", f"{FP8} {eagle(3)}", **accepting(3), **VERIFY)
    under_topk(stock)
    assert_every_replay_verified(stock, EAGLE_KINDS)
    assert stock.state()["nsa_plugin"]["backends"]["target"] == "DeepseekSparseAttnBackend"
    assert_nothing_found(stock)


def test_an_audit_of_stock_finds_the_stale_schedule_at_5_steps_and_stops_only_if_asked(serve):
    flags = f"{BF16} {eagle(5)}"
    warning = serve("dsa", flags, **VERIFY)
    stopping = serve("dsa", flags, **VERIFY, NSA_PLUGIN_ON_MISMATCH="stop")
    answers(warning, [prompt(300, 0)], [8])
    assert warning.state()["nsa_plugin"]["mismatches"] > 0
    with pytest.raises(ChildProcessError):
        answers(stopping, [prompt(300, 0)], [8])
    for server in (warning, stopping):
        assert "mode decode, batch size 1, draft step 0: indexer_schedule[" in server.output()


def test_sglang_serve_with_one_step_fused_softmax_and_a_batch_above_the_largest_graph(serve):
    flags = f"{FP8} {eagle(1)} --cuda-graph-bs-decode 1 2"
    launcher = ("-c", "from sglang.cli.main import main; main()", "serve")
    env = NO_FAST_PATH | VERIFY | {"NSA_PLUGIN_FUSED_SOFTMAX": "1"}
    ours = serve("nsa_plugin", flags, "v32", launcher, **env)
    stock = serve("dsa", flags)
    batch = [prompt(n, n) for n in (100, 200, 300)], [40, 30, 10]
    actual, expected = answers(ours, *batch)[0], answers(stock, *batch)[0]
    assert tokens(actual) == tokens(expected)
    for own, theirs in zip(actual, expected, strict=True):
        assert [value for value, _ in own] == pytest.approx(
            [value for value, _ in theirs], abs=1e-5
        )
    assert_every_replay_verified(ours, ["target_verify", "draft_extend"])
    assert_served_by_plugin(ours)

    before = ours.state()["nsa_plugin"]["fused_softmax_calls"]
    sampled = [server.generate(batch[0][:1], [1], temperature=0.7) for server in (ours, stock)]
    assert sampled[0][0]["output_ids"] == sampled[1][0]["output_ids"]
    assert ours.state()["nsa_plugin"]["fused_softmax_calls"] > before > 0


ENGINE = """
import json, sys, sglang
if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], attention_backend="nsa_plugin", kv_cache_dtype="fp8_e4m3",
        speculative_algorithm="EAGLE", speculative_num_steps=7, speculative_eagle_topk=1,
        speculative_num_draft_tokens=8, max_total_tokens=8192, max_running_requests=2,
        mem_fraction_static=0.85, disable_prefill_cuda_graph=True, sampling_backend="pytorch",
    )
    engine.generate("Seven steps", {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True})
    print("STATUS", json.dumps(engine.get_server_info()["internal_states"][0]["nsa_plugin"]))
    engine.shutdown()
"""


def test_engine_with_7_steps(tiny_model, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "1")
    command = [sys.executable, "-c", ENGINE, tiny_model("v32")]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert '"draft": "Plugin' in result.stdout, result.stderr[-4000:]
    assert all(re.search(rf'"{kind}": [1-9]', result.stdout) for kind in EAGLE_KINDS)


def test_the_demo_serves():
    command = [sys.executable, "-m", "nsa_plugin", "demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-4000:]
    assert re.search(
        r"nsa_plugin active.*active: decode attention.*left to stock", result.stdout, re.S
    )
    assert re.search(r"Verified (\d+) of \1 replays: \d+ draft, \d+ target_verify", result.stdout)

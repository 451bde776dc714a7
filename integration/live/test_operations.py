"""What docs/deployment.md has operators do, on real servers of tiny models."""

import json
import os
import re
import secrets
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from integration.live.traffic import answers, prompt
from nsa_plugin.local_server.server import BF16_DEFAULT, TINY, eagle
from tests.support.deployment_page import GAUGES, PRODUCTION, benchmark_arguments

pytestmark = pytest.mark.gpu
WITH_GRAPHS = TINY.replace("--cuda-graph-backend-prefill disabled", "--cuda-graph-bs-prefill 256")
SHORTER = (
    "--gsp-num-groups 4 --gsp-num-turns 3 --gsp-system-prompt-len 2500 --gsp-question-len 100 "
    "--gsp-output-len 16"
)
REPORTED_AS = {"the draft steps' replay metadata": "draft steps share buffers"}


@pytest.fixture
def python():
    """Return a function that starts Python with some arguments, and gives a function to wait."""
    processes = []

    def start(*arguments, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, *arguments], env=os.environ | env, **pipes)
        processes.append(process)

        def finish():
            output, errors = process.communicate(timeout=900)
            print(*arguments[:3], output[:3000], errors[-3000:], sep="\n")
            return process.returncode, output

        return finish

    yield start
    for process in processes:
        process.kill()


def status(python, server, **env):
    url = f"127.0.0.1:{server.port}/v1"
    code, output = python("-m", "nsa_plugin", "status", url, "--json", **env)()
    return code, output and json.loads(output)


def explain(python, server, **env):
    words = server.process.args
    line = ["sglang", "serve", *words[words.index("--model-path") :]]
    return python("-m", "nsa_plugin", "explain", "--json", "--", *line, **env)


def assert_foreseen(finish_explaining, served):
    code, output = finish_explaining()
    assert code == 0
    foreseen = json.loads(output)["features"]
    expected = {REPORTED_AS.get(name, name) for name in foreseen["expected"]}
    assert len(expected) > 5
    assert expected <= set(served["active"]) <= expected | set(foreseen["undecided"])
    assert foreseen["left_to_sglang"].items() <= served["left_to_sglang"].items()
    return json.loads(output)


def gauges(server):
    """Return the samples of each gauge that the manual names."""
    families = text_string_to_metric_families(server.request("/metrics"))
    return {each.name: each.samples for each in families if each.name in GAUGES}


@pytest.mark.sglang("1.0.1")
def test_the_manuals_comparison_with_status_gauges_and_explain(serve, python, tiny_model, tmp_path):
    key, arch = secrets.token_hex(8), "glm-shared:8"
    flags = f"{BF16_DEFAULT} {eagle(3)} --enable-metrics --api-key {key}"
    stock = serve("dsa", flags, arch, base_flags=WITH_GRAPHS)
    ours = serve("nsa_plugin", flags, arch, base_flags=WITH_GRAPHS, **PRODUCTION)
    without_a_gpu = explain(python, ours, CUDA_VISIBLE_DEVICES="", **PRODUCTION)

    runs = {}
    for side, server in {"sglang": stock, "plugin": ours}.items():
        url, keys = f"http://127.0.0.1:{server.port}", {"SGLANG_ADMIN_API_KEY": server.admin_key}
        words = benchmark_arguments(URL=url, MODEL=tiny_model(arch), SIDE=side)
        words += [*SHORTER.split(), "--output-file", str(tmp_path / side)]
        server.wait()
        runs[side] = python(*words, OPENAI_API_KEY=key, **keys)
    for side, finish in runs.items():
        assert finish()[0] == 0
        result = json.loads((tmp_path / side).read_text())
        print(side, "started in", result["server_info"]["startup_time"])
        assert (result["tag"], result["completed"]) == (side, 12)
        named = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "output_throughput")
        assert all(result[field] > 0 for field in named)

    assert status(python, ours)[0] == 2
    code, answer = status(python, stock, NSA_PLUGIN_API_KEY=key)
    assert (code, answer["workers"], gauges(stock)) == (3, [], {})
    code, served = status(python, ours, NSA_PLUGIN_API_KEY=key)
    assert code == 0 and served["checks_passed"] > 0
    assert re.search(r"nsa_plugin active on SGLang \S+: the fast path is on", ours.output())

    samples = gauges(ours)
    features = {
        each.labels["feature"]: each.value for each in samples.pop("nsa_plugin:feature_active")
    }
    assert features == dict.fromkeys(served["active"], 1) | dict.fromkeys(
        served["left_to_sglang"], 0
    )
    assert {name.partition(":")[2]: each.value for name, (each,) in samples.items()} == {
        "info": 1,
        "selected": 1,
        "fast_path": 1,
        "verifier_interval": 100,
        "verifier_findings": 0,
    }
    assert assert_foreseen(without_a_gpu, served)["is_gpu_assumed"]


def test_explain_foresees_v4s_features_and_prefill_graphs(serve, python):
    flags = f"{eagle(3)} --skip-tokenizer-init --max-total-tokens 262144"
    server = serve("nsa_plugin", flags, "v4:16", base_flags=WITH_GRAPHS)
    explaining = explain(python, server, SGLANG_DSV4_FP4_EXPERTS="0")
    graphs = server.state()["nsa_plugin"]["prefill_graphs"]
    foreseen = assert_foreseen(explaining, status(python, server)[1])
    assert not foreseen["is_gpu_assumed"]
    for name in ("sizes", "reserved_bytes"):
        assert foreseen["prefill_graphs"][name] == graphs[name]


def test_a_finding_on_the_second_rank_alone_reaches_status_and_the_gauges(serve, python, tmp_path):
    flags = f"{BF16_DEFAULT} --tp-size 2 --cuda-graph-bs-decode 8 --enable-metrics"
    env = PRODUCTION | {"NSA_PLUGIN_VERIFY": "1", "PROBE_FAULT": "one rank"}
    server = serve("nsa_plugin", flags, "v32:32", **env)
    explaining = explain(python, server)
    answers(server, [prompt(300, 0)], [8])
    code, failed = status(python, server)
    assert server.state()["nsa_plugin"]["mismatches"] == 0, "the first rank has seen nothing"
    assert (code, [worker["mismatches"] > 0 for worker in failed["workers"]]) == (1, [False, True])
    findings = gauges(server)["nsa_plugin:verifier_findings"]
    assert {each.labels["rank"]: each.value > 0 for each in findings} == {"0": False, "1": True}
    assert list(tmp_path.glob("nsa-plugin-*.safetensors"))
    assert_foreseen(explaining, failed)

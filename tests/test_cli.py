import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nsa_plugin import compress_attention
from nsa_plugin.cli import main
from nsa_plugin.cli.server import Server
from nsa_plugin.verify.arena import CheckFailure
from nsa_plugin.verify.cases import CASES

HERE = Path(__file__).parent


def python(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def check(capsys, *arguments):
    code = main(["check", "--json", *arguments])
    return code, json.loads(capsys.readouterr().out)


def test_check_reports_the_machine_and_its_results(capsys):
    code, report = check(capsys, "--op", "gather_kv_slots")
    assert (code, report["passed"]) == (0, True)
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["results"] == [
        {"op": "gather_kv_slots", "kernel": "nsa_plugin", "cases": 4, "failures": []}
    ]
    assert main(["check", "--op", "gather_kv_slots"]) == 0
    output = capsys.readouterr()
    assert "gather_kv_slots (nsa_plugin) ...." in output.err
    assert "4/4" in output.out


@pytest.mark.parametrize(
    ("op", "function", "complaint"),
    [
        ("gather_kv_slots", "right_slots", None),
        ("softmax", "right_softmax", None),
        ("build_metadata", "forgets_the_leading_zero", "cu_seqlens_k[row 0"),
        ("build_metadata", "forgets_the_third_backend", "draft step 2"),
        ("gather_kv_slots", "writes_one_past_the_end", "a guard word after out"),
        ("gather_kv_slots", "clobbers_its_input", "the input token_indices was changed"),
        ("gather_kv_pages", "counts_the_last_page_as_full", "lens["),
        ("softmax", "drops_the_smallest_probabilities", "actual 0.0"),
        ("softmax", "does_not_subtract_the_maximum", "actual nan"),
    ],
)
def test_check_judges_a_candidate(op, function, complaint, capsys):
    code, report = check(capsys, "--candidate", f"{op}=tests.wrong_kernels:{function}")
    errors = [failure["error"] for failure in report["results"][0]["failures"]]
    assert (code, report["passed"]) == ((1, False) if complaint else (0, True))
    assert not complaint or any(complaint in error for error in errors), errors


def test_check_rejects_a_compressor_that_writes_the_ring_before_it_reads(device):
    def writes_first(kv_score, state, plan, *weights, out):
        compress_attention(kv_score, state, replace(plan, compress=plan.compress[:0]), *weights)
        compress_attention(kv_score, state, plan, *weights, out=out)

    case = next(case for case in CASES if case.name == "ratio 4, indexer head, chunks")
    with pytest.raises(CheckFailure, match="rows"):
        case.run(writes_first, device)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op sofmax", "there is no op 'sofmax'"),
        ("--candidate softmax", "OP=module:function"),
        ("--candidate softmax=nowhere:f", "cannot load nowhere:f"),
        ("--candidate softmax=os:sep", "not callable"),
    ],
)
def test_check_refuses_bad_arguments(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_demo_without_a_gpu_says_so_and_verifies_every_replay():
    result = python("-m", "nsa_plugin", "demo", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "No GPU" in result.stdout
    assert "Verified 18 of 18 replays" in result.stdout


FAKE_SERVER = """
import http.server, sys, time
class Reply(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nserved")
print("fired up", flush=True)
time.sleep(1)
port = int(sys.argv[sys.argv.index("--port") + 1])
server = http.server.HTTPServer(("127.0.0.1", port), Reply)
print("Uvicorn running", flush=True)
server.serve_forever()
"""


def test_a_starting_server_holds_its_port_and_is_ready_once_it_listens(tmp_path):
    with Server(tmp_path, tmp_path / "log", "", launcher=("-c", FAKE_SERVER)) as server:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))
        assert server.request("/") == "served"


def test_replay_reproduces_a_dump_without_a_gpu():
    dump = HERE / "data/dump-v1.safetensors"
    result = python("-m", "nsa_plugin", "replay", dump, CUDA_VISIBLE_DEVICES="")
    recorded, reproduced, verdict = result.stdout.splitlines()
    assert result.returncode == 1
    assert "page_table[row 3, column 4]" in reproduced
    assert recorded.removeprefix("Recorded:   ") == reproduced.removeprefix("Reproduced: ")
    assert "kernel is right" in verdict


@pytest.mark.parametrize(("arch", "draft"), [("v32", "2.eh_proj"), ("v4", "3.e_proj")])
def test_tiny_model_has_scaled_distinct_weights_and_a_draft_layer(arch, draft, tmp_path, capsys):
    assert main(["tiny-model", str(tmp_path), "--arch", arch]) == 0
    tensors = load_file(tmp_path / "model.safetensors")
    assert f"model.layers.{draft}.weight" in tensors
    matrices = [t for name, t in tensors.items() if t.ndim == 2 and not name.endswith("ape")]
    assert all(abs(t[:64].float().std() * t.shape[1] ** 0.5 - 1) < 0.05 for t in matrices)
    assert len({tuple(t[0, :8].tolist()) for t in matrices}) == len(matrices)
    assert all((t == 1).all() for name, t in tensors.items() if name.endswith("norm.weight"))

    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert main(["tiny-model", str(tmp_path)]) == 2
    assert "not an empty directory" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_the_public_api_imports_neither_sglang_nor_flashinfer():
    code = (
        "import sys; from nsa_plugin import *; print({'sglang', 'flashinfer'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"


def test_every_kernel_compiles_for_hopper():
    result = python(HERE / "compile_for_hopper.py")
    assert result.returncode == 0, result.stderr
    names = "build compress copy fold gather merge plan reduce slots write"
    assert result.stdout.split() == [f"_{name}_kernel" for name in names.split()]

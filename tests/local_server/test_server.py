import contextlib
import json
import socket
import subprocess
from types import SimpleNamespace

import pytest
import torch

from nsa_plugin.local_server import one_gpu, ports
from nsa_plugin.local_server import server as server_module
from nsa_plugin.local_server.parallelism import Parallelism
from nsa_plugin.local_server.server import Server

FAKE_SERVER = """
import http.server, json, sys, time
def flag(name):
    return sys.argv[sys.argv.index(name) + 1]
class Reply(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        is_admin = self.headers["Authorization"] == "Bearer " + flag("--admin-api-key")
        status = 200 if is_admin and self.path != "/refused" else 403
        self.wfile.write(f"HTTP/1.0 {status} -\\r\\n\\r\\n{json.dumps(['the reason'])}".encode())
time.sleep(0.5)
http.server.HTTPServer(("127.0.0.1", int(flag("--port"))), Reply).serve_forever()
"""
WARMING_UP = """
import http.server, sys
class Reply(http.server.SimpleHTTPRequestHandler):
    probes = 0
    def do_GET(self):
        Reply.probes += self.path == "/health"
        status = 503 if self.path == "/health" and Reply.probes < 3 else 200
        self.wfile.write(f"HTTP/1.0 {status} -\\r\\n\\r\\n[{Reply.probes}]".encode())
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Reply).serve_forever()
"""
FAILING_RANK = """
import time
print("[TP1] Scheduler hit an exception: Traceback:\\n  File\\nValueError: the cause")
print("[TP0] Connection closed by peer\\n" * 500, flush=True)
time.sleep(600)
"""


def test_a_starting_server_holds_its_port_and_is_ready_once_it_answers(tmp_path):
    with Server(tmp_path, tmp_path / "log", "", launcher=("-c", FAKE_SERVER)) as server:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))
        assert server.request("/") == ["the reason"]
        with pytest.raises(ChildProcessError, match=r"403.*the reason"):
            server.request("/refused")


def test_a_server_that_warms_up_is_waited_for_whatever_its_log_says(tmp_path):
    with Server(tmp_path, tmp_path / "log", "", None, ("-c", WARMING_UP), base_flags="") as server:
        server.wait(60)
        assert server.request("/probes") == [3]


@pytest.mark.parametrize("code", [FAILING_RANK, "raise ValueError('the cause')"])
def test_a_failed_start_is_reported_with_its_first_cause(code, tmp_path):
    server = Server(tmp_path, tmp_path / "log", "", launcher=("-c", code))
    with server, pytest.raises(ChildProcessError, match=r"(?s)not start:.*ValueError: the cause"):
        server.wait(60)


@pytest.mark.parametrize(("env", "seen"), [({}, "0"), ({"NSA_PLUGIN_SELECT": "1"}, "1")])
def test_the_callers_variable_does_not_select_the_plugin(env, seen, tmp_path, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_SELECT", "yes")
    launcher = ("-c", "import os; print(os.environ['NSA_PLUGIN_SELECT'])")
    with Server(tmp_path, tmp_path / "log", "", env, launcher) as server:
        server.process.wait()
        assert server.output().strip() == seen


@pytest.mark.parametrize(
    ("config", "env", "seen"),
    [
        ({}, {}, "0"),
        ({"expert_dtype": "fp4"}, {}, "1"),
        ({"expert_dtype": "fp4"}, {"SGLANG_DSV4_FP4_EXPERTS": None}, "None"),
    ],
)
def test_sglang_is_told_what_the_config_says_of_the_experts(config, env, seen, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    launcher = ("-c", "import os; print(os.environ.get('SGLANG_DSV4_FP4_EXPERTS'))")
    with Server(tmp_path, tmp_path / "log", "", env, launcher) as server:
        server.process.wait()
        assert server.output().strip() == seen


@pytest.mark.parametrize(
    ("line", "minutes"), [("Loading shard", 600), ('"GET /health HTTP/1.1" 503', 31)]
)
def test_a_server_is_waited_for_while_its_log_shows_progress(line, minutes, tmp_path, monkeypatch):
    """The clock is made up. The server writes a line each minute, and is ready after ten hours."""
    clock = SimpleNamespace(seconds=0)

    def sleep(seconds):
        clock.seconds += 60 if seconds else 0
        with (tmp_path / "log").open("a") as log:
            print(line, file=log)

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, sleep=sleep)
    monkeypatch.setattr(server_module, "time", fake_time)
    monkeypatch.setattr(Server, "_is_healthy", lambda _: clock.seconds == 600 * 60)
    launcher = ("-c", "import time; time.sleep(600)")
    gives_up = pytest.raises(ChildProcessError, match="silent for 1800 s")
    with Server(tmp_path, tmp_path / "log", "", launcher=launcher) as server:
        with gives_up if minutes < 600 else contextlib.nullcontext():
            server.wait()
        assert clock.seconds == minutes * 60


def test_a_block_of_ports_avoids_those_that_are_claimed_or_in_use(monkeypatch):
    with contextlib.ExitStack() as held:
        locks = [held.enter_context(ports.reserve_block()) for _ in range(3)]
        claimed, used, free = starts = [lock.getsockname()[1] for lock in locks]
        held.enter_context(socket.create_server(("127.0.0.1", used + 5)))
        locks[1].close()
        locks[2].close()
        monkeypatch.setattr(ports, "_BLOCK_STARTS", starts)
        assert held.enter_context(ports.reserve_block()).getsockname()[1] == free != claimed
        with pytest.raises(OSError, match="consecutive ports"):
            ports.reserve_block()


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--kv-cache-dtype fp8_e4m3 --port 1", 1),
        ("--tp-size 4 --tp 2", 2),
        ("--tensor-parallel=2 --pp-size 2", 4),
        ("--tp-size 4 --dp 2 --enable-dp-attention", 4),
        ("--tp-size 4 --attn-dp-size 2 --moe-dense-tp-size 1", 4),
        ("--tp-size 4 --dp-size 2", 8),
    ],
)
def test_ranks_are_counted_as_sglang_counts_them(flags, ranks):
    assert Parallelism.from_flags(flags.split()).ranks == ranks


@pytest.mark.parametrize(("gpus", "shares"), [(1, True), (3, True), (4, False)])
def test_ranks_share_a_gpu_only_where_the_host_has_too_few(gpus, shares, tmp_path, monkeypatch):
    start = subprocess.Popen
    echo = "import json, sys; print(json.dumps(sys.argv[1:]))"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(
        subprocess, "Popen", lambda words, **rest: start([words[0], "-c", echo, *words[1:]], **rest)
    )
    with Server(tmp_path, tmp_path / "log", "--tp-size 2 --pp-size 2") as server:
        server.process.wait()
        words = json.loads(server.output())
    wrapper = ["-m", "nsa_plugin.local_server.one_gpu"] if shares else []
    assert words[: words.index("--model-path")] == [*wrapper, "-m", "sglang.launch_server"]
    assert server.shares_gpu == shares


def test_flags_that_need_separate_gpus_are_refused():
    with pytest.raises(ValueError, match="--enable-symm-mem needs a GPU for each rank"):
        one_gpu.adapt_flags(["--tp", "2", "--enable-symm-mem"])

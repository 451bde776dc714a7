"""`nsa-plugin status`, against a stand-in for SGLang's /server_info on loopback."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from nsa_plugin.cli import main
from nsa_plugin.status import client
from nsa_plugin.status.address import Address
from tests.support.deployment_page import probe_command

FEATURES = [
    {"feature": "decode attention", "active": True, "reason": ""},
    {"feature": "top-k", "active": False, "reason": "stock's is faster"},
]


def worker(rank, **changes):
    place = {"rank": rank, "device": str(rank), "host": "node", "pid": 100 + rank}
    state = {"version": "9.1", "selected": True, "fast": True, "verifier": "on 1 in 100"}
    return place | state | {"mismatches": 0, "broken_checks": 0} | changes


def group(*workers, silent=()):
    own = {"features": FEATURES, "verified": {"decode": 1200}, "verified_calls": {"top-k": 34}}
    return {"nsa_plugin": own | {"workers": workers, "silent_ranks": silent}}


def info(*groups):
    return {"version": "1.0.1", "internal_states": groups}


@pytest.fixture
def server(monkeypatch):
    """It answers with its `code`, `headers` and `body`, or drips bytes until the test ends."""
    monkeypatch.delenv("NSA_PLUGIN_API_KEY", raising=False)
    state = SimpleNamespace(code=200, headers={}, key=None, drips=False, paths=[])
    state.body, ended = info(group(worker(0), worker(1))), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.paths.append(self.path)
            is_refused = state.key and self.headers["Authorization"] != f"Bearer {state.key}"
            self.send_response(401 if is_refused else state.code)
            for name, value in state.headers.items():
                self.send_header(name, value)
            self.end_headers()
            while state.drips and not ended.wait(0.02):
                self.wfile.write(b" ")
            is_raw = isinstance(state.body, bytes)
            self.wfile.write(state.body if is_raw else json.dumps(state.body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        state.url = f"127.0.0.1:{http.server_port}"
        yield state
        ended.set()
        http.shutdown()


@pytest.fixture
def status(server, capsys):
    def status(*words):
        code = main(["status", server.url, *words])
        return code, "".join(capsys.readouterr())

    return status


def test_a_healthy_server_is_described(status, server):
    assert status() == (
        0,
        "OK: the fast path is on, and nothing wrong has been reported.\n"
        f"http://{server.url} runs nsa_plugin 9.1 on SGLang 1.0.1.\n"
        "The fast path is on in every rank (2).\n"
        "The verifier is on 1 in 100. Checks that have passed: 1,234.\n\n"
        "Active:\n  decode attention\n\nLeft to SGLang:\n  top-k (stock's is faster)\n",
    )


@pytest.mark.parametrize(
    ("groups", "code", "words"),
    [
        ([group(worker(0), worker(1, mismatches=3))], 1, "rank 1 (GPU 1 of node): mismatches 3"),
        ([group(worker(0)), group(worker(0, pid=7, broken_checks=1))], 1, "broken checks 1"),
        ([group(worker(0, fast=False, mismatches=1))], 1, "FAILED"),
        ([group(worker(0, verifier="off"))], 0, "nothing is checked"),
        ([group(worker(0), worker(1))] * 2, 0, "every rank (2)"),
        ([group(worker(0), worker(1, version="9.2"))], 0, "nsa_plugin 9.1 or 9.2"),
        ([group(worker(0, fast=False))], 3, "The fast path is off, for the reasons below"),
        ([group(worker(0), worker(1, fast=False))], 3, "on rank 1 (GPU 1 of node)."),
        ([group(worker(0), silent=[1])], 3, "not reported, on rank 1."),
        ([group(worker(0)), {}], 3, "not reported, on group 1."),
        ([group(worker(0, fast=False, selected=False))], 3, "only audits"),
        ([{}], 3, "runs SGLang 1.0.1 without the plugin"),
    ],
)
def test_the_exit_status_follows_the_worst_rank(groups, code, words, status, server):
    server.body = info(*groups)
    found, text = status()
    assert found == code and words in text
    found, text = status("--json")
    assert (found, json.loads(text)["verdict"]) == (
        code,
        ["ok", "findings", "", "fast_path_off"][code],
    )


@pytest.mark.parametrize("mismatches", [0, 2])
def test_a_server_of_an_earlier_release_speaks_for_its_first_rank(mismatches, status, server):
    own = {"version": "0.4.0", "features": FEATURES, "fast": True, "verifier": "on"}
    server.body = info({"nsa_plugin": own | {"mismatches": mismatches, "broken_checks": 0}})
    code, text = status()
    assert code == bool(mismatches) and "reports only the first rank" in text


def test_the_key_comes_from_the_flag_or_the_variable_and_is_never_shown(
    status, server, monkeypatch
):
    server.key = "sesame"
    code, text = status()
    assert code == 2 and "Set NSA_PLUGIN_API_KEY" in text
    for wrong in ("barley", "barley\nHost: x", "barleyé"):
        code, text = status("--api-key", wrong)
        assert code == 2 and "key" in text and "barley" not in text
    assert status("--api-key", "sesame")[0] == 0
    monkeypatch.setenv("NSA_PLUGIN_API_KEY", "sesame\n")
    assert status()[0] == 0


def test_neither_a_redirect_nor_a_proxy_gets_the_request(status, server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{server.url}")  # it would be asked for a whole URL
    server.code, server.headers = 307, {"Location": f"http://{server.url}/moved"}
    code, text = status()
    assert code == 2 and "redirects to" in text and server.paths == ["/server_info"]


@pytest.mark.parametrize(
    ("code", "body", "words"),
    [
        (404, b"", "has no /server_info"),
        (503, b"", "HTTP status 503"),
        (200, b"<html>", "not JSON"),
        (200, b"[" * 5000, "not JSON"),
        (200, b" " * 10001, "sent more than"),
        (200, [], "not an SGLang server"),
        (200, {"workers_count": 2}, "If it is a router"),
        (200, info(7), "not in a known form"),
        (200, info(group(worker(0, mismatches="many"))), "not in a known form"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_other_reply_is_no_verdict(code, body, words, status, server, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 10000)
    server.code, server.body = code, body
    found, text = status()
    assert found == 2 and words in text


def test_a_reply_that_never_ends_times_out(status, server):
    server.drips = True
    code, text = status("--timeout", "0.2")
    assert code == 2 and "did not answer in 0.2 s" in text


def test_a_closed_port_is_named(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert main(["status", url]) == 2
    assert f"cannot reach http://{url}" in capsys.readouterr().err


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_time_out_is_refused(seconds, status, server):
    with pytest.raises(SystemExit, match="2"):
        status(f"--timeout={seconds}")
    assert server.paths == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gpu7", "http://gpu7:30000"),
        (" GPU7:8000/ ", "http://gpu7:8000"),
        ("8000", "http://127.0.0.1:8000"),
        (":8000", "http://127.0.0.1:8000"),
        ("http://0.0.0.0:30000", "http://127.0.0.1:30000"),
        ("[::1]:8000/health_generate", "http://[::1]:8000"),
        ("http://gpu7/v1/", "http://gpu7:80"),
        ("https://llm.example/glm/v1/chat/completions", "https://llm.example:443/glm"),
        ("gpu7/get_server_info?x=1", "http://gpu7:30000"),
        ("gpu7/v1x", "http://gpu7:30000/v1x"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert str(Address.parse(typed)) == meant


@pytest.mark.parametrize(
    "typed",
    ["", "a b", "http://", "grpc://gpu7", "gpu7:port", "gpu7:0", "99999", "[::1", "me:secret@gpu7"],
)
def test_other_text_is_no_address(typed):
    with pytest.raises(ValueError, match=r"not an address|cannot hold a password") as refusal:
        Address.parse(typed)
    assert "secret" not in str(refusal.value)


def test_a_probe_imports_neither_torch_nor_sglang(server):
    command = [sys.executable, "-X", "importtime", "-m", "nsa_plugin", "status", server.url]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "http.client" in imported and not imported & {"torch", "sglang", "numpy", "triton"}


@pytest.mark.parametrize(
    ("state", "is_ready"),
    [(group(worker(0)), True), ({}, True), (group(worker(0, mismatches=1)), False)],
)
def test_the_manuals_probe_fails_on_a_finding_and_not_after_a_rollback(state, is_ready, server):
    server.body = info(state)
    *shell, script = probe_command(server.url)
    script = script.replace("nsa-plugin", f"{sys.executable} -m nsa_plugin")
    assert (subprocess.run([*shell, script], capture_output=True).returncode == 0) == is_ready

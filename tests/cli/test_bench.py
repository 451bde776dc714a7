"""The command, against a stand-in for SGLang. integration/ runs it against the real one."""

import importlib.util
import json
import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nsa_plugin.bench import measure
from nsa_plugin.bench.timing import Client
from nsa_plugin.cli import bench, main

SMALL = "--first-token 300 --rounds 2x1K --runs 2"


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Pretend to have an H100 and SGLang. Return a function that lists the servers started."""
    card = SimpleNamespace(name="H100", total_memory=79 * 2**30)
    record, scratch = tmp_path / "record", tmp_path / "scratch"
    record.touch()
    scratch.mkdir()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(bench, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=str)))
    monkeypatch.setattr(bench, "version", lambda _: "0.5.17")
    monkeypatch.setattr(measure, "LAUNCHER", (str(Path(__file__).parent / "fake_sglang.py"),))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("FAKE_RECORD", str(record))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    handlers[signal.SIGINT] = signal.signal(signal.SIGINT, signal.default_int_handler)

    def servers():
        return [json.loads(line) for line in record.read_text().splitlines()]

    yield servers
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert not list(scratch.iterdir())
    assert not [server for server in servers() if Path(f"/proc/{server['pid']}").exists()]


def test_stock_and_the_plugin_get_the_same_flags_and_layers_are_cut(started, capsys, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "100")
    extra = ["--json-model-override-args", '{"a": 1}']
    assert main(["bench", "v32", *SMALL.split(), "--json", "--", *extra]) == 0
    output = capsys.readouterr()
    report, (stock, plugin, *_) = json.loads(output.out), started()
    assert report["layers"] < report["model_layers"] == 61
    assert f"Cut to {report['layers']} layers" in output.err
    assert [result["kv_gib"] for result in report["results"].values()][:2] == [12, 13]
    assert report["results"]["stock"]["round_ms"]["2x1K"].keys() == {"median", "min", "max", "mean"}
    differing = [
        pair for pair in zip(stock["argv"], plugin["argv"], strict=True) if len({*pair}) > 1
    ]
    assert ("dsa", "nsa_plugin") in differing and len(differing) <= 4  # and two ports and a key
    assert extra[1] in stock["argv"]
    assert (stock["verify"], plugin["verify"]) == ("", "100")


def test_the_table_has_each_load_and_says_what_is_left_out(started, capsys):
    assert main(["bench", "glm", "--layers", "4", *SMALL.split()]) == 0
    table = capsys.readouterr().out
    for text in ("4 of 78 layers", "First token, 300", "Decode round, 2x1K", "all-reduce"):
        assert text in table


def test_a_plugin_that_did_not_serve_gives_no_figures(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_IDLE", "1")
    assert main(["bench", "v32", *SMALL.split()]) == 2
    output = capsys.readouterr()
    assert "Active: nothing. Left to stock: metadata (x)" in output.err
    assert not output.out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_server_and_no_file(number, started, monkeypatch):
    monkeypatch.setattr(Client, "round_ms", lambda *_: os.kill(os.getpid(), number))
    assert main(["bench", "v32", *SMALL.split()]) == 130
    assert len(started()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("v33", "there is no v33"),
        ("v32 --tp 3", "does not divide"),
        ("v32 --layers 62", "the model has 61"),
        ("v32 --rounds 8*16K", "is not a load"),
        ("v32 --first-token 160K", "do not fit the model's context"),
        ("v32 --first-token --rounds", "nothing to time"),
        ("v32 -- --tp-size=8", "bench runs one rank"),
        ("v32 -- --host 0.0.0.0", "bench chooses it"),
    ],
)
def test_bad_input_starts_nothing(arguments, message, started, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not started()


def test_no_gpu_and_no_sglang_are_named(started, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "v32"]) == 2
    assert "no GPU is visible" in capsys.readouterr().err
    monkeypatch.setattr(bench, "importlib", importlib)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert main(["bench", "v32"]) == 2
    assert "SGLang is not installed" in capsys.readouterr().err

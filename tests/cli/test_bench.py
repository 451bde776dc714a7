"""The command, against a stand-in for SGLang. integration/ runs it against the real one."""

import importlib.util
import itertools
import json
import os
import shlex
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nsa_plugin.bench import columns, measure, models, timing
from nsa_plugin.bench.client import Source
from nsa_plugin.bench.table import render
from nsa_plugin.cli import bench, main

SMALL = "--first-token 300 --rounds 2x1K --runs 2"


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Pretend to have an H100 and SGLang. Return a function that lists the servers started."""
    gpu = SimpleNamespace(name="H100", total_memory=79 * 2**30)
    record, scratch = tmp_path / "record", tmp_path / "scratch"
    record.touch()
    scratch.mkdir()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(bench, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=str)))
    monkeypatch.setattr(bench, "version", lambda _: "0.5.17")
    monkeypatch.setattr(measure, "LAUNCHER", (str(Path(__file__).parent / "fake_sglang.py"),))
    monkeypatch.setattr(columns, "_DRIVER_SECONDS", 0)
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
    both = ["--columns", "stock", "plugin"]
    extra = ["--json-model-override-args", '{"a": 1}']
    assert main(["bench", "v32", *SMALL.split(), "--json", *both, "--", *extra]) == 0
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
    assert (stock["verify"], plugin["verify"]) == (None, "100")
    assert not any(server["imitated"] for server in started())


@pytest.mark.parametrize(
    ("inherited", "fast", "imitated"),
    [(None, None, "8"), ("0", None, "8"), ("decode", "decode", "")],
)
def test_the_fast_column_is_the_flag_alone(inherited, fast, imitated, started, capsys, monkeypatch):
    if inherited:
        monkeypatch.setenv("NSA_PLUGIN_FAST", inherited)
    run("v32 --first-token 300 --rounds --columns stock plugin fast", capsys)
    found = [(server["fast"], server["imitated"]) for server in started()]
    assert found == [(None, ""), ("0", ""), (fast, imitated)]


@pytest.mark.parametrize(
    ("line", "backends", "imitated"),
    [
        ("minimax-m3 -- --attention-backend triton", [["triton"], ["triton"]], "2"),
        ("qwen3.8-flash-next --", [[], ["nsa_plugin"]], "4"),
    ],
)
def test_a_block_sparse_model_has_any_dense_backend_in_both_columns(
    line, backends, imitated, started, capsys, monkeypatch
):
    monkeypatch.setattr(bench, "version", lambda _: "1.0.1")
    report = run(f"--layers 4 --rounds --first-token 300 --runs 1 {line}", capsys)
    assert [bool(result["active"]) for result in report["results"].values()] == [False, True]
    pairs = [itertools.pairwise(server["argv"]) for server in started()]
    assert [[b for a, b in own if a == "--attention-backend"] for own in pairs] == backends
    assert [server["imitated"] for server in started()] == ["", imitated]


def test_the_verifier_is_refused_for_rows_that_are_made_up(started, capsys, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "100")
    assert main(["bench", "v32", *SMALL.split()]) == 2
    assert "cannot check a lone rank" in capsys.readouterr().err
    assert not started()


def test_the_table_has_each_load_and_says_what_is_left_out(started, capsys):
    assert main(["bench", "glm", "--layers", "4", *SMALL.split()]) == 0
    table = capsys.readouterr().out
    for text in ("4 of 78 layers", "First token, 300", "Decode round, 2x1K", "all-reduce"):
        assert text in table


@pytest.mark.parametrize(
    ("sizes", "is_cut"),
    [
        ("--layers 61 -- --max-total-tokens 9000", False),
        ("--layers 61", True),
        ("-- --max-total-tokens 9000", True),
    ],
)
def test_layers_are_kept_if_the_cache_has_a_size_too(sizes, is_cut, started, capsys):
    report = run(f"v32 --columns stock --first-token 300 --rounds {sizes}", capsys)
    assert (report["layers"] < 61) == is_cut


def test_a_plugin_that_did_not_serve_gives_no_figures(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_IDLE", "1")
    monkeypatch.setenv("FAKE_SLOW", "1")
    assert main(["bench", "v32", *SMALL.split(), "--json"]) == 2
    output = capsys.readouterr()
    assert "Active: nothing. Left to stock: metadata (x)" in output.err
    report = json.loads(output.out)
    assert (list(report["results"]), list(report["failures"])) == (["stock"], ["fast"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_server_and_no_file(number, started, monkeypatch):
    monkeypatch.setattr(timing, "simulated_decoding", lambda *_: os.kill(os.getpid(), number))
    assert main(["bench", "v32", *SMALL.split()]) == 130
    assert len(started()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("v33", "there is no v33"),
        ("v32 --tp 3", "does not divide"),
        ("v32 --layers 62", "the model has 61"),
        ("v4-flash --layers 3", "DeepSeek-V4 needs 4"),
        ("v4-flash --tp 16", "does not divide the model's o_groups, 8"),
        ("v4.1", "needs SGLang 0.5.23 or later, and this is 0.5.17"),
        ("v32 --rounds 8*16K", "is not a load"),
        ("v32 --first-token 161K", "do not fit the model's context"),
        ("v32 --first-token --rounds", "nothing to time"),
        ("v32 --turns 128K", "128K is no turn"),
        ("v32 --turns 128K+1", "two tokens or more"),
        ("v32 --turns 128K+0", "is not a load"),
        ("v32 --rounds 8x4K+1K", "give it to --turns"),
        ("v32 --turns 1000+512", "must be a multiple of 256"),
        ("v32 --turns 128K+32K", "do not fit the model's context"),
        ("v32 --turns 4K+512 -- --disable-radix-cache", "turns need the prefix cache"),
        ("v32 --turns 512x128K+512", "not even one layer"),
        ("v32 --tp 4 -- --tp-size=8", "--tp is 4, but the flags after -- ask for 8"),
        ("v32 -- --tensor-parallel 3", "does not divide"),
        ("v32 -- --tp 0", "at least 1"),
        ("v32 -- --attn-dp-size 8", "bench runs one rank"),
        ("v32 -- vllm serve --tp 8", "neither a flag of SGLang nor its command"),
        ("/models/GLM-5.3", "there is no /models/GLM-5.3"),
        ("deepseek-ai/DeepSeek-V4-Pro-0813", "there is no deepseek-ai"),
        ("v32 -- --pipeline=2", "bench runs one rank"),
        ("v32 -- --attention-b fa3", "compares dsa with nsa_plugin"),
        ("v32 -- --attention-backend dsv4", "compares dsa with nsa_plugin"),
        ("v32 --real -- --nnodes 2", "one host"),
        ("v32 --real -- --tp-size two", "invalid int value"),
        ("v32 --real --stock-flags=--tp=2", "the same ranks"),
        ("v32 --prompts text", "--prompts needs --real"),
        ("v32 --real --prompts /nonexistent.json", "No such file"),
        ("v32 --output /nonexistent/report.json", "a directory that exists"),
        ("v32 --alternate", "pass --max-total-tokens"),
        (
            "v4-pro --alternate --rounds --first-token 8K --layers 20",
            "2 servers fit this GPU with --layers",
        ),
        ("v32 --stock-flags=--port=1", "bench chooses it"),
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


def run(arguments, capsys, status=0):
    assert (
        main(["bench", *shlex.split(f"--json --columns stock fast --runs 2 {arguments}")]) == status
    )
    return json.loads(capsys.readouterr().out)


def test_both_sides_get_published_times_for_every_collective(started, capsys):
    stock_flags = "--stock-flags='--dsa-prefill-backend fa3'"
    report = run(f"glm-5.3 --layers 10 --first-token 16K --rounds {stock_flags} --preload", capsys)
    stock, fast = started()
    assert (stock["imitated"], fast["imitated"]) == ("", "8")
    assert "fa3" in stock["argv"] and "fa3" not in fast["argv"]
    assert "--speculative-num-steps 5" in report["flags"]
    # Two chunks of 96 MiB, each with 2 embeddings and 11 layers, and 2 gathers of 303 KiB.
    all_reduces = 2 * ((2 + 2 * 11) * (0.320 + 0.565) / 2 + 2 * 0.0151)
    for column, split in (("stock", 0), ("fast", 10 * 0.206 + 20 * 0.404)):
        result = report["results"][column]
        measured = result["first_token_ms"]["16K"]["median"]
        expected = {"measured": measured, "tensor_parallel": all_reduces, "split": split}
        expected["total"] = sum(expected.values())
        assert result["modelled_first_token_ms"]["16K"] == pytest.approx(expected, abs=0.002)
    for text in ("First token, 16K, links modelled", "local copies", "are not measured"):
        assert text in render(report)


def test_a_short_load_is_repeated_and_its_collectives_are_those_of_one_run(
    started, capsys, tmp_path
):
    report = run("v32 --first-token 300 --rounds --columns fast --min-seconds 1", capsys)
    assert len((tmp_path / "prompts").read_text().splitlines()) > 3  # a warm-up and two runs
    assert report["results"]["fast"]["collectives"]["300"]["all_gathers"] == 10


ALTERNATE = "--layers 4 --alternate -- --max-total-tokens 65536"


def test_alternating_servers_get_each_prompt_in_turn(started, capsys, tmp_path):
    report = run(f"v32 --first-token 300 --rounds 2x1K {ALTERNATE}", capsys)
    prompts = [json.loads(line) for line in (tmp_path / "prompts").read_text().splitlines()]
    short = [tuple(prompt) for prompt in prompts if len(prompt) == 300]
    assert short[::2] == short[1::2] and len({*short}) == 3  # a warm-up and two runs
    stock, fast = report["results"].values()
    assert (stock["collectives"], fast["collectives"]["300"]["all_gathers"]) == ({}, 10)
    assert list(stock["round_ms"]) == list(fast["round_ms"]) == ["2x1K"]


def test_alternating_servers_fail_together_and_keep_their_figures(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_CRASH", "40000")
    report = run(f"v32 --first-token 300 40000 --rounds {ALTERNATE}", capsys, 2)
    assert list(report["failures"]) == ["stock", "fast"]
    assert [list(r["first_token_ms"]) for r in report["results"].values()] == [["300"], ["300"]]


def test_a_load_that_kills_a_server_costs_neither_the_later_loads_nor_the_next_column(
    started, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("FAKE_CRASH", "40000")
    loads = "--first-token 300 40000 500 --rounds --columns fast stock --tp 4"
    report = run(f"v32 {loads} --output {tmp_path}/out.json --logs {tmp_path}/logs", capsys, 2)
    assert json.loads((tmp_path / "out.json").read_text()) == report
    assert [list(r["first_token_ms"]) for r in report["results"].values()] == [
        ["300", "500"],
        ["300", "40000", "500"],
    ]
    assert "FAILED, fast: first token at 40000: /generate failed" in render(report)
    assert "no published times for 4 ranks" in render(report)
    for log in ("fast.log", "fast.crash-1.log"):
        assert "fired up" in (tmp_path / "logs" / log).read_text()


def test_a_column_whose_servers_keep_dying_is_given_up(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_CRASH", "300 400 500")
    assert main(["bench", "v32", "--first-token", "300", "400", "500", "--rounds"]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split() == ["stock"] and lines[5].startswith("First token, 300")
    assert lines[-1] == "FAILED, fast: a second server died, so the rest was not tried"
    assert len(started()) == 3


def test_a_load_that_the_cache_cannot_hold_is_left_out(started, capsys):
    report = run("v32 --layers 1 --first-token --rounds 64x16K 2x1K --columns stock", capsys, 2)
    assert list(report["results"]["stock"]["round_ms"]) == ["2x1K"]
    assert "64x16K: the KV cache holds 1,000,000 tokens" in report["failures"]["stock"]


def computed(tmp_path, purpose):
    """Return how many tokens were not cached, for each request whose ID begins so."""
    requests = map(json.loads, (tmp_path / "requests").read_text().splitlines())
    return [tokens for request_id, tokens in requests if request_id.startswith(purpose)]


def test_a_turn_has_its_wall_time_its_gpu_time_and_the_hosts(started, capsys, tmp_path):
    report = run("v32 --layers 4 --turns 2x17K+512 17K+2K", capsys)
    assert computed(tmp_path, "bench-fill") == [16384] * 4  # for each column, two prefixes
    assert computed(tmp_path, "bench-timed") == ([512] * 6 + [2048] * 3) * 2
    stock, fast = report["results"].values()
    assert not stock["first_token_ms"] and not stock["round_ms"]
    assert stock["gpu_turn_ms"] == {"2x17K+512": 10.24, "17K+2K": 20.48}
    assert fast["turn_span_ms"] == {"2x17K+512": 7.68, "17K+2K": 15.36}
    assert fast["collectives"]["17K+2K"]["all_gathers"] == 10
    table = " ".join(render(report).split())
    assert "Turn, 17K+2K, in a graph no yes" in table
    assert "host in the forward pass 40.0 (40.0 to 40.0) 30.0 (30.0 to 30.0) 1.333x" in table


@pytest.mark.parametrize("flag", ["--real", "--real-prefills"])
def test_real_prefills_are_not_filled(flag, started, capsys, tmp_path):
    report = run(f"v32 --layers 4 --turns 9K+512 --no-gpu-time --columns stock {flag}", capsys)
    assert not computed(tmp_path, "bench-fill") and computed(tmp_path, "")[0] == 9 * 1024 + 2
    assert "imitates" not in " ".join(report["left_out"])


def test_a_prefix_that_was_not_found_gives_no_figure(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_FORGETS", "4000")
    report = run("v32 --layers 4 --turns 16K+512 4K+512 1K+512 --columns stock", capsys, 2)
    assert list(report["results"]["stock"]["turn_ms"]) == ["1K+512"]
    assert "16K+512: the prefix cache kept 0 tokens" in report["failures"]["stock"]
    assert "4K+512: a request found 0 tokens" in report["failures"]["stock"]


def test_a_turn_whose_new_tokens_were_cached_gives_no_figure(started, capsys, monkeypatch):
    monkeypatch.setattr(Source, "unique_piece", lambda _self, tokens, _dice: [7] * tokens)
    assert main(["bench", "v32", "--turns", "1K+512", "--columns", "stock"]) == 2
    assert "found 1,280 tokens in the prefix cache, and not 1,024" in capsys.readouterr().err


def test_a_run_that_is_ended_has_saved_each_figure_already(started, capsys, monkeypatch, tmp_path):
    output, saved = tmp_path / "out.json", []

    def end(*_):
        saved.append(json.loads(output.read_text()))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(timing, "simulated_decoding", end)
    report = run(f"v32 {SMALL} --output {output} --preload", capsys, 130)
    assert saved == [report]
    assert list(report["results"]["stock"]["first_token_ms"]) == ["300"]
    assert list(report["failures"]) == ["stock", "fast"]
    assert len(started()) == 1  # the other never passed its gate


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A directory with a config and weights. integration/ reads configs through transformers."""
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(models.BUILT_IN["v32"]))
    (directory / "model.safetensors").touch()
    monkeypatch.setattr(
        models, "load_config", lambda _: json.loads((directory / "config.json").read_text())
    )
    return directory


def test_real_ranks_serve_the_checkpoint_and_are_compared_with_stock(
    started, checkpoint, capsys, tmp_path
):
    (tmp_path / "text.json").write_text(json.dumps(list(range(1000))))
    loads = f"--first-token 600 --rounds --prompts {tmp_path}/text.json --columns fast stock"
    report = run(f"--real {checkpoint} {loads} -- --tp-size 4 --pp-size 2", capsys)
    for server in started():
        assert str(checkpoint) in server["argv"] and not server["imitated"]
        assert not {"dummy", "EAGLE"} & {*server["argv"]}
    assert (report["tp"], report["ranks"], report["gpus"], report["link"]) == (4, 8, 8, None)
    stock, fast = (result["logprob_distance"]["600"] for result in report["results"].values())
    assert stock["prefill"] == {"mean": 0, "max": 0, "tokens": 256}
    assert fast["prefill"] == {"mean": 0.25, "max": 0.25, "tokens": 256}
    assert fast["decode"] == {"mean": 0.25, "max": 0.25, "tokens": 9}
    assert fast["decode_against_prefill"] == {"mean": 0.125, "max": 0.125, "tokens": 31}
    assert not report["disagreements"]
    assert "0.2500, at most 0.2500" in render(report)
    for prompt in map(json.loads, (tmp_path / "prompts").read_text().splitlines()):
        assert prompt[:600] == [(prompt[0] + i) % 1000 for i in range(600)]


@pytest.mark.parametrize(
    ("wrong", "named"), [("prefill", "fast, prefill at 300"), ("decode", "fast, decode against")]
)
def test_a_distance_well_past_stocks_own_fails_the_run(
    wrong, named, started, checkpoint, capsys, monkeypatch
):
    monkeypatch.setenv("FAKE_WRONG", wrong)
    report = run(f"--real {checkpoint} --first-token 300 --rounds", capsys, 1)
    (disagreement,) = report["disagreements"]
    assert disagreement.startswith(named) and disagreement.endswith("the limit is 0.5000")
    assert f"TOO FAR FROM STOCK, {named}" in render(report)


def test_real_ranks_have_real_acceptance_and_only_their_own_drafts(
    started, checkpoint, capsys, monkeypatch
):
    monkeypatch.setenv("SGLANG_SIMULATE_ACC_LEN", "3")
    loads = f"--real {checkpoint} --first-token --rounds 2x1K"
    plain = run(f"{loads} --columns stock", capsys)
    assert "--speculative" not in plain["flags"] and not plain["results"]["stock"]["acceptance"]
    drafted = run(f"{loads} -- --speculative-algorithm EAGLE", capsys)
    for result, tokens in zip(drafted["results"].values(), (2, 3), strict=True):
        assert result["acceptance"]["2x1K"] == pytest.approx(tokens, abs=0.02)
        assert result["round_ms"]["2x1K"]["median"] == 7
    assert "tokens in a round 1.99 2.98" in " ".join(render(drafted).split())


def test_real_ranks_without_weights_get_the_whole_config(started, checkpoint, capsys):
    (checkpoint / "model.safetensors").unlink()
    config = models.BUILT_IN["v32"] | {"quantization_config": {"quant_method": "w4afp8"}}
    (checkpoint / "config.json").write_text(json.dumps(config | {"sliding_window_pattern": 6}))
    report = run(f"--real {checkpoint} --first-token 300 --rounds --columns fast", capsys)
    (server,) = started()
    assert "dummy" in server["argv"]
    assert server["config"] == models.BUILT_IN["v32"] | {"sliding_window_pattern": 6}
    assert "which are in w4afp8" in report["notes"][0]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("[1, 2]", "", "has 2 tokens, and the longest prompt 300"),
        ('{"a": 1}', "", "has the fields a"),
        ("[129280]", "", "has the token 129280"),
        ("[1, {", "", "cannot be read"),
        pytest.param("[" * 100_000, "", "has 0 tokens", id="brackets"),
        ("[]", "--layers 4", "cannot cut a model"),
    ],
)
def test_bad_input_for_real_ranks_starts_nothing(
    content, flags, message, started, checkpoint, capsys, tmp_path
):
    (tmp_path / "text.json").write_text(content)
    arguments = f"--real {checkpoint} --first-token 300 --rounds --prompts {tmp_path}/text.json"
    assert main(["bench", *f"{arguments} {flags}".split()]) == 2
    assert message in capsys.readouterr().err
    assert not started()


def flag(server, name):
    return server["argv"][server["argv"].index(name) + 1]


@pytest.mark.parametrize("fp4", ["1", "0"])
def test_a_rank_of_v4_is_padded_in_every_column(fp4, started, capsys, monkeypatch):
    if fp4 == "0":
        monkeypatch.setenv("SGLANG_DSV4_FP4_EXPERTS", "0")
    assert main(["bench", "v4-flash", "--tp", "4", "--layers", "4", *SMALL.split()]) == 0
    servers = started()
    assert [flag(s, "--attention-backend") for s in servers] == ["dsv4", "nsa_plugin"]
    for server in servers:
        assert (server["pad"], server["fp4"]) == ("4", fp4)
        assert flag(server, "--speculative-algorithm") == "EAGLE"
        assert server["config"]["num_attention_heads"] == 16
    assert ("FP8 weights stand in" in capsys.readouterr().out) == (fp4 == "0")


@pytest.mark.parametrize(("load", "has_room"), [("2x17K", True), ("1x17K", False), ("2x1K", False)])
def test_v4_gets_room_for_the_windows_of_several_long_prefixes(load, has_room, started, capsys):
    report = run(f"v4-flash --layers 4 --first-token --rounds {load} --columns stock", capsys)
    assert ("--swa-full-tokens-ratio 0.1" in report["flags"]) == has_room


def test_a_rank_of_v4_whose_heads_were_not_padded_gives_no_figures(started, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_UNPADDED", "1")
    assert main(["bench", "v4-flash", "--columns", "stock", *SMALL.split()]) == 2
    output = capsys.readouterr()
    assert not output.out and "did not let bench pad the heads" in output.err


def test_v4_1_as_it_is_published_gets_dspark_and_says_what_differs(
    started, checkpoint, capsys, monkeypatch
):
    monkeypatch.setattr(bench, "version", lambda _: "1.0.1")
    (checkpoint / "config.json").write_text(json.dumps(models.BUILT_IN["v4.1"]))
    assert main(["bench", str(checkpoint), "--json", "--layers", "10", *SMALL.split()]) == 0
    report, (server, _) = json.loads(capsys.readouterr().out), started()
    assert list(report["results"]) == ["stock", "fast"]
    assert flag(server, "--speculative-algorithm") == "DSPARK"
    assert flag(server, "--speculative-dspark-block-size") == "5"
    assert server["config"]["model_type"] == "deepseek_v41"
    assert server["config"]["vision_config"]["num_hidden_layers"] == 32
    text = server["config"]["text_config"]
    assert (text["engram_layer_ids"], text["moe_intermediate_size"]) == ([1, 3], 288)
    assert (report["model_layers"], report["link"]) == (40, None)
    for note in ("vision tower", "every look-up is local", "8 of these 10 layers select"):
        assert note in " ".join(report["notes"])


def test_a_column_that_a_model_lacks_is_refused(started, capsys, monkeypatch):
    monkeypatch.setattr(bench, "version", lambda _: "1.0.1")
    assert main(["bench", "glm-5.3-flash", "--columns", "deterministic"]) == 2
    assert "no deterministic column for GLM-5.3-Flash yet: choose" in capsys.readouterr().err


def test_a_real_checkpoint_of_v4_is_left_to_pad_and_to_name_its_experts(
    started, checkpoint, capsys
):
    (checkpoint / "config.json").write_text(json.dumps(models.BUILT_IN["v4-flash"]))
    run(f"--real {checkpoint} --first-token 300 --rounds --columns stock", capsys)
    (server,) = started()
    assert (server["pad"], server["fp4"]) == ("", None)


@pytest.mark.parametrize(
    ("model", "is_traced"),
    [("v32", False), ("v32 --gpu-time", True), ("v4-pro", True), ("v4-pro --no-gpu-time", False)],
)
def test_gpu_time_is_asked_for_except_with_v4(model, is_traced, started, capsys):
    report = run(f"{model} --layers 4 {SMALL} --columns stock plugin", capsys)
    found = [(r["gpu_first_token_ms"], r["gpu_round_ms"]) for r in report["results"].values()]
    traced = [({"300": 3}, {"2x1K": 1}), ({"300": 1.5}, {"2x1K": 0.5})]
    assert found == (traced if is_traced else [({}, {})] * 2)
    table = " ".join(render(report).split())
    assert ("Decode round, 2x1K, GPU time 1.00 0.50 2.000x" in table) == is_traced


@pytest.mark.parametrize("command", ["", "sglang serve", "python3 -m sglang.launch_server"])
def test_a_pasted_launch_line_is_understood(command, started, capsys):
    line = "--model-path deepseek-ai/DeepSeek-V4-Flash --tp 4 --ep-size 4 --attention-backend dsv4"
    line += " --host 127.0.0.7 --port 30000 --kv-cache-dtype fp8_e4m3"
    report = run(f"DeepSeek-V4-Flash --layers 4 {SMALL} -- {command} {line}", capsys)
    assert (report["model"], report["tp"]) == ("v4-flash", 4)
    assert [flag(server, "--attention-backend") for server in started()] == ["dsv4", "nsa_plugin"]
    for server in started():
        assert flag(server, "--kv-cache-dtype") == "fp8_e4m3"
        assert not {"--tp", "--ep-size", "127.0.0.7", "serve", line.split()[1]} & {*server["argv"]}
    for said in ("built-in v4-flash", "--ep-size is left out", "address is left out", "its MODEL"):
        assert said in " ".join(report["notes"])


def test_a_load_of_the_whole_context_leaves_room_for_its_reply(started, capsys):
    loads = "--first-token 160K --rounds --runs 1 --columns stock"
    report = run(f"deepseek-ai/DeepSeek-V3.2 --tp-size 4 --layers 4 {loads}", capsys)
    assert (report["tp"], list(report["results"]["stock"]["first_token_ms"])) == (4, ["159K"])
    assert "160K leaves no room for a reply, so it is 159K." in report["notes"]


def test_a_directory_is_not_taken_for_the_model_that_it_is_named_after(
    started, checkpoint, capsys, monkeypatch
):
    monkeypatch.chdir(checkpoint.parent)
    directory = checkpoint.rename("GLM-5.3").absolute()
    monkeypatch.setattr(models, "load_config", lambda _: models.BUILT_IN["v32"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    run("GLM-5.3 --real --first-token 300 --rounds --columns stock", capsys)
    assert str(directory) in started()[0]["argv"]


def test_the_variables_of_a_pasted_line_reach_the_servers(started, capsys, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "")
    line = "'export NSA_PLUGIN_VERIFY=7 && sglang serve --tp 4 --config a.yaml > log &'"
    report = run(f"v32 --layers 4 {SMALL} --columns plugin -- {line}", capsys)
    assert (report["tp"], started()[0]["verify"]) == (4, "7")
    assert "The line sets NSA_PLUGIN_VERIFY." in report["notes"]
    assert "Only SGLang reads the file of --config" in " ".join(report["notes"])

"""The fast path for DeepSeek-V4 and V4.1 on two ranks, where stock pads their heads."""

import json
import re

import pytest
import torch

from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.test_deterministic import active
from integration.live.test_v4_metadata import DSPARK_CONFIG
from integration.live.traffic import FAST, VERIFY, accepting, answers, prompt
from nsa_plugin.local_server.server import eagle

pytestmark = pytest.mark.gpu
FLAGS = (
    "--tp-size 2 --chunked-prefill-size 2048 --max-total-tokens 262144 --skip-tokenizer-init "
    "--cuda-graph-bs-decode 8"
)
GRAPHS = "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 256 1984"
"""Whole chunks are too large for these, so they run eagerly."""
PROMPTS = [prompt(n, n) for n in (3, 100, 250, 381, 700, 2300, 2600, 3000)]
WINDOW, PAST_TOP_K, REPLY, MARGIN = 128, 2048, 48, 1.3


def errors(server, checkpoint):
    """Return the median error of log-probabilities against transformers, by stretch."""
    sequences, actual = served_logprobs(server, PROMPTS, REPLY)
    stretches = {"in the window": [], "past it": [], "past top-k": [], "decode": []}
    for own, exact in zip(actual, exact_logprobs(checkpoint, sequences, "cuda"), strict=True):
        prefill, decode = (own - exact).abs().split([len(own) - REPLY, REPLY])
        parts = (*prefill.tensor_split([WINDOW, PAST_TOP_K]), decode)
        for found, part in zip(stretches.values(), parts, strict=True):
            found.append(part)
    medians = {name: round(float(torch.cat(e).median()), 4) for name, e in stretches.items()}
    print(medians)
    return medians


def worse(actual, expected):
    return {name for name in expected if not actual[name] <= MARGIN * expected[name]}


def assert_ours_and_verified(server, kinds, calls=()):
    status = server.state()["nsa_plugin"]
    print(status["batches"], status["verified"], status["verified_calls"])
    assert status["verified_calls"].keys() >= {"union attention", "gathered attention", *calls}
    assert status["verified"].keys() >= kinds
    assert status["mismatches"] == status["broken_checks"] == 0
    assert "attention stock" not in status["batches"]


def test_v4_is_as_right_as_stock_and_a_wrong_slot_or_sink_is_not(serve, switches, tiny_model):
    flags, checkpoint = f"{FLAGS} {eagle(3)}", tiny_model("v4:32")
    stock = serve("dsv4", flags, "v4:32", **accepting(4))
    env = accepting(4) | FAST | VERIFY | switches.env | {"NSA_PLUGIN_ON_MISMATCH": "warn"}
    ours = serve("nsa_plugin", f"{flags} {GRAPHS}", "v4:32", **env)
    with stock:
        expected = errors(stock, checkpoint)
    switches.set("scores")
    actual = errors(ours, checkpoint)
    answers(ours, PROMPTS[1:2], [1])  # too few rows for bands
    assert_ours_and_verified(ours, {"target_verify"}, {"top-k", "other ranks' selection"})
    assert not worse(actual, expected)
    assert {"True", "False"} == set(re.findall(r"Prefill batch.*graph: (\w+)", ours.output()))
    for fault in ("slot", "sink"):
        switches.set(fault)
        before = ours.state()["nsa_plugin"]["mismatches"]
        assert "in the window" in worse(errors(ours, checkpoint), expected)
        assert ours.state()["nsa_plugin"]["mismatches"] > before
    assert re.search(r"mode prefill, .* layer \d attention\[row \d+", ours.output())
    assert max(expected.values()) < 0.3, "unrelated log-probabilities would differ by about 1"


@pytest.mark.sglang("0.5.23")
def test_long_rows_select_alike_by_stocks_top_k_and_by_ours(serve):
    """The verifier keeps our top-k."""
    flags = "--max-total-tokens 262144 --skip-tokenizer-init --chunked-prefill-size 8192"
    exact = serve("nsa_plugin", flags, "v4:16", **FAST, **VERIFY)
    graphed = serve("nsa_plugin", f"{flags} {GRAPHS} 8192", "v4:16", **FAST)
    (ours,), (theirs,) = (served_logprobs(s, [prompt(40_000, 0)], 1)[1] for s in (exact, graphed))
    apart = (ours - theirs).abs()[-4000:].median()
    print(f"the last rows are {apart:.4f} apart")
    assert apart < 0.08, "that is the error of either against transformers"
    assert graphed.state()["nsa_plugin"]["batches"]["top-k stock"] == 1
    assert "top-k stock" not in exact.state()["nsa_plugin"]["batches"]


def after_bounded_replay(server, flush=True):
    """Unless a prompt's own log-probabilities are wanted, the later layers see only its end."""
    if flush:
        server.flush_cache()
    wanted = {"return_logprob": True, "token_ids_logprob": list(range(2, 66))}
    replies = server.generate(PROMPTS[3:], [1] * len(PROMPTS[3:]), **wanted)
    entries = [reply["meta_info"]["output_token_ids_logprobs"][0] for reply in replies]
    return torch.tensor([[entry[0] for entry in own] for own in entries])


def assert_tracks_stock(ours, stock):
    """transformers has no V4.1. So stock scores the tokens that we gave."""
    sequences, actual = served_logprobs(ours, PROMPTS, 12)
    _, expected = served_logprobs(stock, sequences, 1)
    apart = [(own - theirs[:-1]).abs() for own, theirs in zip(actual, expected, strict=True)]
    prefill, decode = torch.cat([a[:-12] for a in apart]), torch.cat([a[-12:] for a in apart])
    print(f"apart by {prefill.median():.4f} in prefill, and {decode.median():.4f} in decode")
    assert max(prefill.median(), decode.median()) < 0.1
    bounded = (after_bounded_replay(ours) - after_bounded_replay(stock)).abs().median()
    print(f"and by {bounded:.4f} under bounded replay")
    assert bounded < 0.1


@pytest.mark.parametrize(
    "graphs",
    [
        pytest.param("", id="eager", marks=pytest.mark.sglang("0.5.23")),
        pytest.param(f"{GRAPHS} 2048", id="graphs", marks=pytest.mark.sglang("1.0.1")),
    ],
)
def test_v41_tracks_stock_with_dspark(graphs, serve):
    flags = f"{FLAGS} --speculative-algorithm DSPARK --speculative-dspark-block-size 5"
    stock = serve("dsv4", flags, "v4.1:16")
    ours = serve("nsa_plugin", f"{flags} {graphs}", "v4.1:16", **FAST, **VERIFY)
    assert_tracks_stock(ours, stock)
    answers(ours, PROMPTS[1:2], [1])
    assert_ours_and_verified(ours, {"target_verify"})
    assert ours.request("/server_info")["enable_decoder_swa_bounded_replay"]
    was_replayed = bool(re.search(r"Prefill batch.*graph: True", ours.output()))
    assert was_replayed == ("prefill graphs" in active(ours)) == bool(graphs)


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize("graphs", ["", f"{GRAPHS} 2048"], ids=["eager", "graphs"])
def test_v41_tracks_stock_under_encoder_replay(graphs, serve):
    """Each request keeps its window in a ring, and a cached prefix rebuilds it."""
    flags = f"{FLAGS} --enable-encoder-swa-bounded-replay --max-running-requests 8"
    stock = serve("dsv4", flags, "v4.1:16")
    ours = serve("nsa_plugin", f"{flags} {graphs}", "v4.1:16", **FAST)
    assert_tracks_stock(ours, stock)
    hits = [after_bounded_replay(server, flush=False) for server in (ours, stock)]
    assert (hits[0] - hits[1]).abs().median() < 0.1
    assert re.search(r"#cached-token: [1-9]", ours.output())
    assert bool(re.search(r"Prefill batch.*graph: True", ours.output())) == bool(graphs)
    batches = ours.state()["nsa_plugin"]["batches"]
    assert batches["attention union"] and "attention stock" not in batches


@pytest.mark.sglang("1.0.1")
def test_v4_with_dspark_prefills_in_graphs(serve):
    flags = "--chunked-prefill-size 512 --max-total-tokens 262144 --skip-tokenizer-init "
    flags += "--cuda-graph-bs-decode 8 --speculative-algorithm DSPARK --load-format dummy "
    flags += "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 256 512 "
    flags += f"--json-model-override-args '{json.dumps(DSPARK_CONFIG)}'"
    ours = serve("nsa_plugin", flags, "v4:16", **FAST, **VERIFY)
    answers(ours, PROMPTS, [12] * len(PROMPTS))
    answers(ours, PROMPTS[1:2], [1])
    assert_ours_and_verified(ours, {"target_verify"}, {"top-k"})
    assert set(re.findall(r"Prefill batch.*graph: (\w+)", ours.output())) == {"True"}

"""The fast path for DeepSeek-V4 and V4.1 on two ranks, where stock pads their heads."""

import json
import re

import pytest
import torch

from integration.live.altered import with_sinks
from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.test_deterministic import active
from integration.live.test_v4_metadata import DSPARK_CONFIG
from integration.live.traffic import VERIFY, WARN, accepting, answers, prompt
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
CANDIDATES = 16_384


def errors(server, checkpoint):
    return errors_of(*served_logprobs(server, PROMPTS, REPLY), checkpoint)


def errors_of(sequences, actual, checkpoint):
    """Return the median error of log-probabilities against transformers, by stretch."""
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


def test_v4_is_as_right_as_stock_and_a_wrong_slot_or_sink_is_not(
    serve, switches, tiny_model, tmp_path
):
    flags, checkpoint = f"{FLAGS} {eagle(3)}", tiny_model("v4:32")
    stock = serve("dsv4", flags, "v4:32", **accepting(4))
    env = accepting(4) | VERIFY | switches.env | WARN
    ours = serve("nsa_plugin", f"{flags} {GRAPHS}", "v4:32", **env)
    with stock:
        expected = errors(stock, checkpoint)
    switches.set("scores")
    served = served_logprobs(ours, PROMPTS, REPLY)
    actual = errors_of(*served, checkpoint)
    # In this model each rank has the other's sinks, so it must be far from what was served.
    exchanged = with_sinks(checkpoint, tmp_path / "exchanged", lambda sinks: sinks.roll(16))
    with_others_sinks = errors_of(*served, exchanged)
    answers(ours, PROMPTS[1:2], [1])  # too few rows for unions
    assert_ours_and_verified(ours, {"target_verify"}, {"top-k", "other ranks' selection"})
    assert not worse(actual, expected)
    assert "in the window" in worse(with_others_sinks, expected)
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
    exact = serve("nsa_plugin", flags, "v4:16", **VERIFY)
    graphed = serve("nsa_plugin", f"{flags} {GRAPHS} 8192", "v4:16")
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


def assert_tracks_stock_among_candidates(ours, stock, switches):
    """Past `CANDIDATES` tokens, the last layer selects only among the blocks that another chose."""
    tokens, mismatches = prompt(CANDIDATES + 3000, "long"), ours.state()["nsa_plugin"]["mismatches"]
    (sequence,), (right,) = served_logprobs(ours, [tokens], REPLY)
    _, (expected,) = served_logprobs(stock, [sequence], 1)
    prefill, decode = (right - expected[:-1]).abs()[CANDIDATES:].tensor_split([-REPLY])
    found = ours.state()["nsa_plugin"]["mismatches"] - mismatches
    switches.set("slot")
    _, (wrong,) = served_logprobs(ours, [sequence], 1)
    spoilt = (wrong - expected).abs()[CANDIDATES:].median()
    print(f"among candidates, apart by {prefill.median():.4f} in prefill, {decode.median():.4f}")
    print(f"in decode, and {spoilt:.4f} with a wrong slot. The verifier found {found} before that")
    assert found == 0 and prefill.median() < 0.1
    assert decode.median() < 0.15, "so few tokens have an uncertain median"
    assert spoilt > MARGIN * prefill.median()
    assert ours.state()["nsa_plugin"]["mismatches"] > mismatches


@pytest.mark.parametrize(
    "graphs",
    [
        pytest.param("", id="eager", marks=pytest.mark.sglang("0.5.23")),
        pytest.param(f"{GRAPHS} 2048", id="graphs", marks=pytest.mark.sglang("1.0.1")),
    ],
)
def test_v41_tracks_stock_with_dspark(graphs, serve, switches):
    flags = f"{FLAGS} --speculative-algorithm DSPARK --speculative-dspark-block-size 5"
    stock = serve("dsv4", flags, "v4.1:16")
    ours = serve("nsa_plugin", f"{flags} {graphs}", "v4.1:16", **VERIFY, **WARN, **switches.env)
    assert_tracks_stock(ours, stock)
    answers(ours, PROMPTS[1:2], [1])
    assert_ours_and_verified(ours, {"target_verify"})
    assert ours.request("/server_info")["enable_decoder_swa_bounded_replay"]
    was_replayed = bool(re.search(r"Prefill batch.*graph: True", ours.output()))
    assert was_replayed == bool(graphs)
    # Without prefill graphs too, SGLang 1.0.1 captures the later layers for bounded replay.
    was_captured = bool(graphs) or "Decoder tail graph: captured" in ours.output()
    assert ("attention in prefill graphs" in active(ours)) == was_captured
    assert_tracks_stock_among_candidates(ours, stock, switches)


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize("graphs", ["", f"{GRAPHS} 2048"], ids=["eager", "graphs"])
def test_v41_tracks_stock_under_encoder_replay(graphs, serve):
    """Each request keeps its window in a ring, and a cached prefix rebuilds it."""
    flags = f"{FLAGS} --enable-encoder-swa-bounded-replay --max-running-requests 8"
    stock = serve("dsv4", flags, "v4.1:16")
    ours = serve("nsa_plugin", f"{flags} {graphs}", "v4.1:16")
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
    ours = serve("nsa_plugin", flags, "v4:16", **VERIFY)
    answers(ours, PROMPTS, [12] * len(PROMPTS))
    answers(ours, PROMPTS[1:2], [1])
    assert_ours_and_verified(ours, {"target_verify"}, {"top-k"})
    assert set(re.findall(r"Prefill batch.*graph: (\w+)", ours.output())) == {"True"}

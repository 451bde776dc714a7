"""GLM-5.3-Flash in real servers: as close to stock's prefill as stock's own decode is.

A judge scores each sequence that a server produced, as one prompt. Its own replies show how far
rounding alone moves a log-probability.
"""

import re
from collections import Counter, defaultdict

import pytest
import torch

from integration.live.oracle import served_logprobs
from integration.live.traffic import (
    NO_FAST_PATH,
    PREFILL_GRAPHS,
    VERIFY,
    WARN,
    accepting,
    answers,
    assert_nothing_found,
    prefill_batches,
    prompt,
)
from nsa_plugin.local_server.server import BF16_DEFAULT, eagle

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("0.5.23")]
FLAGS = f"{BF16_DEFAULT} {eagle(3)} --max-mamba-cache-size 128 --chunked-prefill-size 4096"
TOP_K, FEW, MANY = 2048, 12, 96
SHORT = [prompt(length, f"{length} {turn}") for turn in range(3) for length in range(1, 10)]
"""With their replies these have at most 21 tokens, so that one wrong slot moves most results."""
LONG = [prompt(length, length) for length in (6403, 2046, 3001)]
"""The first has a second chunk on a prefix. The second passes top-k while it decodes."""
MARGIN = 1.5
"""Each median is of about 300 tokens or more, so chance moves a ratio by about 10%."""
CLOSE = 0.2
"""Unrelated log-probabilities would differ by about 1."""


def produce(server):
    """Return the sequences of short prompts, served together, and of long ones, each alone."""
    short = list(zip(*served_logprobs(server, SHORT, FEW), strict=True))
    long = [served_logprobs(server, [tokens], MANY) for tokens in LONG]
    return short, [(sequence, logprobs) for (sequence,), (logprobs,) in long]


def distances(produced, judge):
    """Return the median distance from the judge's log-probabilities, by stretch."""
    short, long = produced
    stretches = defaultdict(list)
    _, judged = served_logprobs(judge, [sequence for sequence, _ in short], 1)
    for (_, own), theirs in zip(short, judged, strict=True):
        stretches["short decode"].append((own - theirs[:-1]).abs()[1 - FEW :])
    for sequence, own in long:
        _, (theirs,) = served_logprobs(judge, [sequence], 1)
        prefill, decode = (own - theirs[:-1]).abs().split([len(own) - MANY, MANY])
        stretches["long decode"].append(decode)
        stretches["under top-k"].append(prefill[:TOP_K])
        stretches["past top-k"].append(prefill[TOP_K:4096])
        stretches["after a prefix"].append(prefill[4096:])
    medians = {name: round(float(torch.cat(own).median()), 4) for name, own in stretches.items()}
    print(medians)
    return medians


def beyond(rounding, actual):
    """Name the stretches that are further from the judge than its own `rounding` explains."""
    limits = dict.fromkeys(actual, rounding["long decode"])
    limits["short decode"] = rounding["short decode"]
    assert 0 < min(limits.values()) <= max(limits.values()) < CLOSE
    return {name for name in actual if not actual[name] <= MARGIN * limits[name]}


def counted_since(before, state):
    return Counter(state["nsa_plugin"]["batches"]) - Counter(before["nsa_plugin"]["batches"])


def test_as_right_as_stock_and_one_wrong_slot_fails(serve, switches):
    model, flags, env = "glm-flash:8", f"{FLAGS} {PREFILL_GRAPHS}", accepting(2)
    stock = serve("dsa", flags, model, **env)
    ours = serve("nsa_plugin", flags, model, **env, **VERIFY, **switches.env)
    exact = serve("nsa_plugin", flags, model, **env, **NO_FAST_PATH)
    fault = WARN | {"PROBE_FAULT": "selection"}
    wrong = serve("nsa_plugin", flags, model, **env, **fault, NSA_PLUGIN_VERIFY="10")

    before = ours.state()
    compiled = len(before["probe"]["compiles"])
    rounding, failures = distances(produce(stock), stock), {}
    for form in ("masked", "gathered"):
        switches.set(form)
        failures[form] = beyond(rounding, distances(produce(ours), stock))
    failures["a wrong slot"] = beyond(rounding, distances(produce(wrong), stock))
    state = ours.state()
    status = state["nsa_plugin"]
    print(failures, status)

    assert failures["masked"] == failures["gathered"] == set()
    assert "short decode" in failures["a wrong slot"]
    assert re.search(r"layer \d attention\[row \d", wrong.output())
    assert counted_since(before, state)["attention masked"] == 3
    assert re.search(r"new-token: 2[3-5]\d\d, .*graph: True", ours.output())
    assert status["verified_calls"].keys() == {"masked attention", "gathered attention"}
    assert sum(status["verified"].values()) > 100
    assert status["mismatches"] == status["broken_checks"] == 0
    left = {report["feature"] for report in status["features"] if not report["active"]}
    assert {"all metadata", "top-k"} <= left and "masked attention in prefill graphs" not in left
    assert [name for name in state["probe"]["compiles"][compiled:] if "nsa_plugin" in name] == []

    stock.flush_cache()
    for tokens in (prompt(7, 0), prompt(1500, 0)):  # under top-k, where stock repeats its bits
        assert answers(exact, [tokens], [24])[0] == answers(stock, [tokens], [24])[0]


GRAPH, LAST_ROWS = 3072, 64
"""A whole chunk is too large for this graph, and runs eagerly."""
SPLITS = ("gathered scores", "masked scores", "split scores")


def last_rows_of_a_full_graph(server):
    """Return [LAST_ROWS, 64]: the log-probabilities of the same 64 tokens after each row."""
    server.flush_cache()
    wanted = {"logprob_start_len": 0, "token_ids_logprob": list(range(2, 66))}
    (reply,) = server.generate([prompt(GRAPH, "full")], [1], return_logprob=True, **wanted)
    facts = reply["meta_info"]
    rows = facts["input_token_ids_logprobs"][1 - LAST_ROWS :] + facts["output_token_ids_logprobs"]
    return torch.tensor([[entry[0] for entry in row] for row in rows])


def test_two_ranks_split_their_rows_eagerly_and_in_a_graph_and_a_misplaced_row_shows(
    serve, switches
):
    """The judge is the same server with every row on both ranks, as the test above has it."""
    flags = f"{FLAGS} --cuda-graph-bs-decode 8 --tp-size 2"
    flags += f" --cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill {GRAPH}"
    env = accepting(4) | VERIFY | WARN | switches.env
    server = serve("nsa_plugin", flags, "glm-flash:16", **env)

    def scored(words, tokens, new_tokens=1):
        switches.set(words)
        (sequence,), (logprobs,) = served_logprobs(server, [tokens], new_tokens)
        return sequence, logprobs

    before = server.state()
    sequence, decoded = scored("gathered", LONG[0], 2 * MANY)
    whole = scored("gathered", sequence)[1][:-1]
    rounding, apart = float((decoded - whole).abs()[-2 * MANY :].median()), {}
    for words in SPLITS:
        gaps = (scored(words, sequence)[1][:-1] - whole).abs()
        apart[f"{words}, eagerly"] = float(gaps[TOP_K:4096].median())
        apart[f"{words}, in a padded graph"] = float(gaps[4096:].median())
    status, chunks = server.state()["nsa_plugin"], prefill_batches(server)[-2 * len(SPLITS) :]
    print(rounding, apart, status, chunks)
    assert 0 < rounding < CLOSE and max(apart.values()) <= MARGIN * rounding
    assert [chunk.in_graph for chunk in chunks] == [False, True] * len(SPLITS)
    batches = counted_since(before, server.state())
    assert batches["scores split"] >= 6 and batches["attention split"] >= 2
    assert batches["attention masked"] == 2
    assert {"split attention", "other ranks' selection"} <= status["verified_calls"].keys()
    assert_nothing_found(server)

    # Without padding, the row that is misplaced is a real one: the last but one.
    def rows_under(words):
        switches.set(words)
        rows = last_rows_of_a_full_graph(server)
        assert prefill_batches(server)[-1].in_graph
        return rows

    unsplit = rows_under("gathered")
    for words in ("split", "gathered scores"):
        right, wrong = (
            (rows_under(own) - unsplit).abs().median(1).values for own in (words, f"{words} swap")
        )
        print(f"{words}: rows are {right.median():.4f} apart, the misplaced one {wrong[-2]:.4f}")
        assert right.median() <= MARGIN * rounding
        assert wrong[-2] > max(rounding, 2 * right.median())

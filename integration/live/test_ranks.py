"""Servers of several ranks, on GPUs of their own if the host has enough, and else on one."""

import re

import pytest
import torch

from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.traffic import (
    NO_FAST_PATH,
    NO_GRAPHS,
    PREFILL_GRAPHS,
    VERIFY,
    WARN,
    accepting,
    answers,
    assert_served_by_plugin,
    prompt,
)
from nsa_plugin.local_server.server import BF16_DEFAULT, FP8, dp_attention, eagle

pytestmark = pytest.mark.gpu
TOP_K, REPLY = 2048, 48
ONE_SIZE = "--cuda-graph-bs-decode 8"
"""Ranks that share a GPU take seconds to capture each graph."""
MIXED = [prompt(length, length) for length in (301, 90, 130, 41, 2601, 2300, 2200, 2101)]
MANY = [prompt(len(tokens), f"{len(tokens)} {turn}") for turn in range(3) for tokens in MIXED]
MARGIN = 1.4
"""Of `MANY`, the shortest stretch has 576 tokens. Chance moves a ratio of medians by about 9%."""
CLOSE = 0.3
"""This is above stock's median errors. Unrelated log-probabilities would differ by about 1."""


def errors(server, checkpoint, prompts=MANY):
    """Return the median error of log-probabilities against transformers, by stretch."""
    sequences, actual = served_logprobs(server, prompts, REPLY)
    stretches = {}
    for own, exact in zip(actual, exact_logprobs(checkpoint, sequences, "cuda"), strict=True):
        prefill, decode = (own - exact).abs().split([len(own) - REPLY, REPLY])
        parts = {"prefill under top-k": prefill[:TOP_K], "prefill past top-k": prefill[TOP_K:]}
        parts[f"decode {'past' if len(prefill) > TOP_K else 'under'} top-k"] = decode
        for name, part in parts.items():
            stretches[name] = torch.cat([stretches.get(name, part[:0]), part])
    medians = {name: round(float(e.median()), 4) for name, e in stretches.items() if len(e)}
    print(medians)
    return medians


def assert_verified(server):
    for state in server.states():
        status = state["nsa_plugin"]
        assert sum(status["verified"].values()) > 0
        assert status["mismatches"] == status["broken_checks"] == 0


def test_without_the_fast_path_two_ranks_give_stocks_bits(serve):
    flags = f"{FP8} {eagle(3)} {ONE_SIZE} --tp-size 2"
    stock = serve("dsa", flags, **accepting(3))
    ours = serve("nsa_plugin", flags, **accepting(3), **NO_FAST_PATH, **VERIFY)
    batch = [prompt(n, n) for n in (300, 61, 1, 700, 1500)], [40, 12, 30, 25, 33]
    assert answers(ours, *batch)[0] == answers(stock, *batch)[0]
    assert_served_by_plugin(ours)
    assert_verified(ours)


LONG, SHORT = prompt(5001, "long"), prompt(64 + 2051, "short")
PREFIXED = [LONG, prompt(7, "new"), SHORT]
"""1, 7 and 2,051 new tokens on prefixes of 5,000, 0 and 64. The cache holds whole pages, so the
first request computes 9 rows."""
FEW_ROWS = [[*LONG[:4993], 7]]


def after_prefixes(server, switches, words):
    """Return the log-probabilities of a long batch's new tokens, and of a shorter one after it."""
    server.flush_cache()
    switches.set("gathered")
    server.generate([LONG[:5000], SHORT[:66]], [1, 1])
    switches.set(words)
    logprobs = []
    for batch, starts in ((PREFIXED, [5000, 0, 65]), (FEW_ROWS, [4993])):
        replies = server.generate(
            batch, [1] * len(batch), return_logprob=True, logprob_start_len=starts
        )
        assert [r["meta_info"]["cached_tokens"] for r in replies] == [n // 64 * 64 for n in starts]
        for facts in (reply["meta_info"] for reply in replies):
            entries = facts["input_token_logprobs"][1:] + facts["output_token_logprobs"]
            logprobs += [entry[0] for entry in entries]
    return torch.tensor(logprobs)


def assert_splits_change_nothing(server, switches):
    """Split scores give the same bits. Split attention is another kernel, and rounds otherwise."""
    before = server.state()["nsa_plugin"]["batches"]
    whole = after_prefixes(server, switches, "gathered")
    assert torch.equal(after_prefixes(server, switches, "gathered scores"), whole)
    masked = after_prefixes(server, switches, "masked")
    assert torch.equal(after_prefixes(server, switches, "masked scores"), masked)
    apart = (after_prefixes(server, switches, "split scores") - whole).abs()
    print(
        f"split attention is {apart.median():.4f} from gathered, and masked attention is", end=" "
    )
    print(f"{(masked - whole).abs().median():.4f}")
    assert 0 < apart.median() <= MARGIN * (masked - whole).abs().median()
    status = server.state()["nsa_plugin"]
    assert status["batches"]["scores split"] >= before.get("scores split", 0) + 6
    assert status["batches"]["attention split"] >= before.get("attention split", 0) + 2
    assert status["batches"]["scores paged"] >= before.get("scores paged", 0) + 5
    assert {"split attention", "other ranks' selection"} <= status["verified_calls"].keys()


@pytest.mark.parametrize(
    ("ranks", "model", "kv"), [(2, "glm-shared:16", FP8), (8, "v32:128", BF16_DEFAULT)]
)
def test_the_fast_path_is_as_right_as_stock(ranks, model, kv, serve, switches, tiny_model):
    flags = f"{kv} {eagle(3)} --tp-size {ranks} --chunked-prefill-size 4096"
    flags += " --max-running-requests 32 --cuda-graph-bs-decode 32"
    stock = serve("dsa", flags, model, **accepting(4))
    env = accepting(4) | VERIFY | switches.env
    ours = serve("nsa_plugin", f"{flags} {PREFILL_GRAPHS}", model, **env)
    with stock:
        expected = errors(stock, tiny_model(model))
    assert max(expected.values()) < CLOSE
    switches.set("split scores")
    actual = errors(ours, tiny_model(model))
    assert {name for name in expected if not actual[name] <= MARGIN * expected[name]} == set()
    assert_splits_change_nothing(ours, switches)
    assert re.search(r"new-token: 2\d\d\d, #cached-token: 50\d\d,.*graph: True", ours.output())
    assert_verified(ours)


@pytest.mark.sglang("0.5.23")
def test_a_turn_in_a_small_graph_is_right_whether_or_not_it_is_split(serve, switches, tiny_model):
    """Its 250 rows are padded to 256. The rows of the turn before it must leave no trace."""
    model, graphs = "glm-shared:16", "--cuda-graph-backend-prefill breakable"
    flags = f"{BF16_DEFAULT} --tp-size 2 {ONE_SIZE} {graphs} --cuda-graph-bs-prefill 256"
    server = serve("nsa_plugin", flags, model, **VERIFY, **switches.env)
    prefix = LONG[:3008]
    server.generate([[*prefix, 7]], [1])

    def errors_of_turn(words, rows):
        switches.set(words)
        tokens = prefix + prompt(rows, words)
        (reply,) = server.generate([tokens], [1], return_logprob=True, logprob_start_len=3008)
        assert reply["meta_info"]["cached_tokens"] == len(prefix)
        own = torch.tensor([each[0] for each in reply["meta_info"]["input_token_logprobs"][1:]])
        (exact,) = exact_logprobs(tiny_model(model), [tokens], "cuda")
        return (own - exact[-len(own) :].cpu()).abs()

    for words, rows in (("split scores", 256), ("gathered", 250), ("split", 250)):
        median = errors_of_turn(words, rows).median()
        print(f"{words}: {median:.4f}")
        assert median < CLOSE
    assert len(re.findall(r"#cached-token: 3008,.*graph: True", server.output())) == 3
    status = server.state()["nsa_plugin"]
    assert status["batches"]["attention split"] == 2 and status["mismatches"] == 0
    assert status["verified_calls"]["split attention"] > 0
    active = [each["feature"] for each in status["features"] if each["active"]]
    assert "prefill graphs that break only for attention's kernel" in active


def test_four_ranks_split_eagerly_and_one_misplaced_row_is_caught(serve, switches):
    env = VERIFY | switches.env | WARN
    server = serve("nsa_plugin", f"{FP8} --tp-size 4 {NO_GRAPHS}", "v32", **env)
    assert_splits_change_nothing(server, switches)
    assert server.state()["nsa_plugin"]["mismatches"] == 0

    # These 32 rows fill every rank's share, so the row that is misplaced is a real one.
    tokens = LONG[:3008] + prompt(32, "more")

    def scored(words):
        server.flush_cache()
        switches.set("gathered")
        server.generate([tokens[:3009]], [1])
        switches.set(words)
        (reply,) = server.generate([tokens], [1], return_logprob=True, logprob_start_len=3008)
        return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]

    for words in ("gathered scores", "split"):
        right, wrong = scored(words), scored(f"{words} swap")
        assert wrong[:-1] == right[:-1] and wrong[-1] != right[-1]


def test_long_rows_are_split_under_whichever_top_k_is_faster(serve, switches):
    """Without the verifier, a release with a faster top-k for long rows gets them."""
    flags = f"{BF16_DEFAULT} --tp-size 2 {NO_GRAPHS} --chunked-prefill-size 8192"
    server, tokens = serve("nsa_plugin", flags, "v32:32", **switches.env), prompt(40_000, 0)
    logprobs = {}
    for words in ("gathered", "gathered scores"):
        switches.set(words)
        (logprobs[words],) = served_logprobs(server, [tokens], 1)[1]
    apart = (logprobs["gathered scores"] - logprobs["gathered"]).abs()[-4000:]
    print(f"the last rows are {apart.median():.4f} apart")
    assert apart.median() < CLOSE / 4
    status = server.state()["nsa_plugin"]
    leaves_them = any("top-k in prefill past" in each["feature"] for each in status["features"])
    assert ("top-k stock" in status["batches"]) == leaves_them
    assert status["batches"]["scores split"] == 5


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param(
            "v32:32", f"--tp-size 2 --moe-dense-tp-size 1 {PREFILL_GRAPHS} 512", id="padded"
        ),
        pytest.param("v32:16", f"--tp-size 2 {dp_attention(2)}", id="data-parallel"),
        pytest.param("glm-shared:8", "--pp-size 2", id="pipeline"),
    ],
)
def test_other_layouts_are_right(model, layout, serve, switches, tiny_model):
    """A lone request leaves a data-parallel rank idle. Its odd length must be padded for two."""
    flags = f"{BF16_DEFAULT} --cuda-graph-bs-decode 2 8 {layout}"
    server = serve("nsa_plugin", flags, model, **VERIFY, **switches.env)
    for words, prompts in (("split", MIXED[:1]), ("masked scores", MIXED[4:5]), ("", MIXED)):
        switches.set(words)
        assert max(errors(server, tiny_model(model), prompts).values()) < CLOSE
    assert_verified(server)
    masks = any("attention masked" in each["nsa_plugin"]["batches"] for each in server.states())
    assert masks == ("--pp-size" not in layout), "stages pass on a shared index as slots"


def test_ranks_with_other_settings_do_not_split_and_stop_only_if_that_was_demanded(
    serve, switches, tiny_model
):
    flags, env = f"{BF16_DEFAULT} --tp-size 2 {NO_GRAPHS}", {"PROBE_FAULT": "settings"}
    demanding = serve("nsa_plugin", flags, "v32:32", **env, NSA_PLUGIN_FAST="1")
    server = serve("nsa_plugin", flags, "v32:32", **env, **switches.env)
    switches.set("split scores")
    assert max(errors(server, tiny_model("v32:32"), MIXED).values()) < CLOSE
    assert not {"scores split", "attention split"} & server.state()["nsa_plugin"]["batches"].keys()
    cause = r"NSA_PLUGIN_FAST is '.+' on rank 0 and '' on rank 1"
    assert re.search(cause, server.output())
    with pytest.raises(ChildProcessError, match=cause):
        demanding.wait()

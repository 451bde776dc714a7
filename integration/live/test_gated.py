"""Hy4, Hy4-flash and GigaChat4 in real servers, under the cookbook's lines.

A judge scores each sequence that a server produced: transformers for Hy4, and otherwise stock, as
one prompt. Stock's own replies show how far rounding alone is from that judge.
"""

import re
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from integration.live import hy4_oracle
from integration.live.altered import with_sinks
from integration.live.gated_servers import CASES, CHUNK, WITH_DFLY
from integration.live.oracle import own_and_best_logprobs, served_logprobs
from integration.live.traffic import (
    VERIFY,
    WARN,
    accepting,
    assert_nothing_found,
    assert_served_by_plugin,
    prefill_batches,
    prompt,
)

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
TOP_K, FEW, MANY = 2048, 20, 48
SHORT = [prompt(length, f"{length} {turn}") for turn in range(4) for length in (2, 3, 5, 8)]
"""With their replies these have at most 28 tokens, so that one wrong slot moves most results."""
LONG = [prompt(length, length) for length in (CHUNK + 2331, 4100, 2700, 2030)]
"""The first has a second chunk that fits the large graph. The last passes top-k in decode."""
MARGIN = 2
"""The two servers' replies differ, and some medians are of 200 tokens. A fault gives 15 or more."""
CLOSE = 0.3
"""Unrelated log-probabilities would differ by about 1."""
FORMS = {"hy4-flash": ("gathered", "split"), "gigachat4-one-rank": ("gathered", "masked")}
ALL_FORMS = ("gathered", "masked scores", "split scores")


def by_transformers(checkpoint):
    model = hy4_oracle.exact_model(checkpoint).cuda()
    return lambda sequences: [own for own, _ in own_and_best_logprobs(model, sequences)]


def as_prompts(server, sequences):
    return [own[:-1] for own in served_logprobs(server, sequences, 1)[1]]


def replies(server, prompts, new_tokens):
    """Return the whole sequences, and the log-probabilities of those tokens that were decoded."""
    sequences, logprobs = served_logprobs(server, prompts, new_tokens)
    return sequences, [own[1 - new_tokens :] for own in logprobs]


def median_distance(actual, judged):
    """Each of `actual` is the end of a judged sequence."""
    gaps = [(own - theirs[-len(own) :]).abs() for own, theirs in zip(actual, judged, strict=True)]
    return round(float(torch.cat(gaps).median()), 4)


class Traffic:
    """One server's replies, and what the judge makes of them."""

    def __init__(self, server):
        self.server = server
        self.short, self.long = replies(server, SHORT, FEW), replies(server, LONG, MANY)

    def judge_by(self, judge):
        self.judged_short, self.judged_long = judge(self.short[0]), judge(self.long[0])

    def in_decode(self):
        return {
            "short decode": median_distance(self.short[1], self.judged_short),
            "long decode": median_distance(self.long[1], self.judged_long),
        }

    def in_prefill(self):
        """Send sequences again as prompts: the longest, and then pairs that fit a small graph."""
        (own,), theirs = as_prompts(self.server, self.long[0][:1]), self.judged_long[0]
        stretches = {"under top-k": (0, TOP_K), "past top-k": (TOP_K, CHUNK)}
        stretches["after a prefix"] = (CHUNK, len(own))
        found = {
            name: median_distance([own[slice(*ends)]], [theirs[slice(*ends)]])
            for name, ends in stretches.items()
        }
        return found | self.in_short_prefills(12)

    def in_short_prefills(self, count):
        pairs = [self.short[0][first : first + 2] for first in range(0, count, 2)]
        short = [own for pair in pairs for own in as_prompts(self.server, pair)]
        return {"short prefill": median_distance(short, self.judged_short[:count])}


def limits_from(stock):
    """A prefill may be as far from the judge as stock's prefill is, or as stock's decode."""
    found = stock.in_decode() | stock.in_prefill()
    print("stock", found)
    assert 0 < found["short decode"] <= max(found.values()) < CLOSE
    in_decode = defaultdict(lambda: found["long decode"])
    in_decode |= dict.fromkeys(("short decode", "short prefill"), found["short decode"])
    return {name: MARGIN * max(own, in_decode[name]) for name, own in found.items()}


def beyond(limits, label, found):
    print(label, found, flush=True)
    return {name for name, distance in found.items() if not distance <= limits[name]}


@pytest.mark.parametrize("kind", CASES)
def test_as_near_to_the_judge_as_stock_and_a_wrong_slot_or_sink_is_not(
    kind, serve, switches, tiny_model, tmp_path
):
    case, has_sinks = CASES[kind], kind.startswith("hy4")
    start = partial(serve, arch=case.tiny, base_flags="", PROBE_GATED="1")
    server = start("nsa_plugin", case.our_flags(), **accepting(3), **VERIFY, **WARN, **switches.env)
    yardstick = start("dsa", case.stock_flags(), **switches.env)
    print(case.our_flags())
    with ThreadPoolExecutor(2) as pool:
        started = pool.map(Traffic, (server, yardstick))
        judge = partial(as_prompts, yardstick)
        judge = by_transformers(tiny_model(case.tiny)) if kind == "hy4" else judge
        ours, stock = started
    for traffic in (ours, stock):
        traffic.judge_by(judge)
    failing = partial(beyond, limits_from(stock))

    before, failures = server.state(), {"decode": failing("decode", ours.in_decode())}
    for words in FORMS.get(kind, ALL_FORMS):
        switches.set(words)
        failures[words] = failing(words, ours.in_prefill())
    state, batches = server.state(), prefill_batches(server)[-8:]
    status = state["nsa_plugin"]
    counts = Counter(status["batches"]) - Counter(before["nsa_plugin"]["batches"])
    print(status, counts, *batches, sep="\n")

    faults = {}
    for word in ("slot", "sink")[: 1 + has_sinks]:
        switches.set(f"gathered {word}")
        sequences, decoded = replies(server, SHORT[:8], FEW // 2)  # each mismatch takes time
        found = {"short decode": median_distance(decoded, judge(sequences))}
        faults[word] = failing(f"a wrong {word}", found | ours.in_short_prefills(2))
    if kind == "hy4":
        trained = with_sinks(tiny_model(case.tiny), tmp_path / "trained", lambda own: own.flip(0))
        assert server.request("/update_weights_from_disk", {"model_path": str(trained)})["success"]
        switches.set("split")
        assert {"short prefill", "under top-k"} <= failing("by the old sinks", ours.in_prefill())
        ours.judge_by(by_transformers(trained))
        failures["new sinks"] = failing("split, with new sinks", ours.in_prefill())

    assert not any(failures.values()), failures
    assert all(own == {"short decode", "short prefill"} for own in faults.values()), faults
    assert re.search(r"layer \d attention\[row \d", server.output())
    assert status["mismatches"] == status["broken_checks"] == 0
    assert sum(status["verified"].values()) > 20
    compiled = state["probe"]["compiles"][len(before["probe"]["compiles"]) :]
    assert [name for name in compiled if "nsa_plugin" in name] == []
    assert_our_kernels_ran(kind, server, status, counts, batches)


def assert_our_kernels_ran(kind, server, status, counts, batches):
    """`counts` are those of the prefills in each form, and `batches` are the last form's."""
    assert_served_by_plugin(server)
    splits = CASES[kind].ranks > 1
    for form in ("gathered", "split")[: 1 + splits]:
        assert counts[f"attention {form}"] >= 8 and f"{form} attention" in status["verified_calls"]
    if kind.startswith("hy4"):  # stock attends densely to the short prompts of GigaChat4's draft
        assert "attention stock" not in status["batches"]
    if kind == "hy4-flash":
        return
    assert counts["attention masked"] == 2 and counts["scores split"] >= 4 * splits
    assert [batch.in_graph for batch in batches] == [False] + [True] * 7
    running = {report["feature"] for report in status["features"] if report["active"]}
    assert running >= {
        "masked attention in prefill graphs",
        "prefill graphs that break only for attention's kernel",
        "the indexer beside attention's queries",
    }


def test_dflys_rounds_are_as_near_to_a_prefill_as_rounding_leaves_them(serve, switches):
    """The test above shows that the prefill is right. Four requests fit the graph, eight do not.

    Only outside a graph does the verifier see the draft's own attention.
    """
    env = {"PROBE_GATED": "1", "PROBE_MEND_DFLY": "1"} | accepting(3) | VERIFY | WARN | switches.env
    flags = f"{WITH_DFLY.our_flags()} --cuda-graph-bs-decode 4"
    server = serve("nsa_plugin", flags, WITH_DFLY.tiny, base_flags="", **env)

    def distance(prompts, words=""):
        switches.set(words)
        sequences, decoded = replies(server, prompts, FEW)
        switches.set("")
        found = median_distance(decoded, as_prompts(server, sequences))
        print(f"{len(prompts)} requests {words}: {found}", server.state()["nsa_plugin"], flush=True)
        return found

    short, long, eager = distance(SHORT[:4]), distance(LONG[2:]), distance(SHORT[:8])
    status = server.state()["nsa_plugin"]
    assert_served_by_plugin(server)
    assert_nothing_found(server)
    assert sum(status["verified"].values()) >= 10 and "attention stock" not in status["batches"]
    assert max(short, long, eager) < CLOSE / 3
    assert distance(SHORT[:4], "sink") > 5 * max(short, eager)

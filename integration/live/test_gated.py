"""Hy4, Hy4-flash and GigaChat4 in real servers, under the cookbook's lines.

A judge scores each sequence that a server produced, as one prompt. For Hy4 that is transformers.
For Hy4-flash it is stock with its attention in float64, and for GigaChat4 stock as it is. Stock's
own distance from that judge shows what rounding alone does.
"""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from integration.live import hy4_oracle
from integration.live.altered import with_sinks
from integration.live.gated_servers import CASES, CHUNK
from integration.live.oracle import own_and_best_logprobs, served_logprobs
from integration.live.traffic import (
    VERIFY,
    WARN,
    accepting,
    assert_served_by_plugin,
    prefill_batches,
    prompt,
)

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
TOP_K, FEW, MANY, TURN = 2048, 20, 96, 55
SHORT = [prompt(length, f"{length} {turn}") for turn in range(4) for length in (2, 3, 5, 8)]
"""With their replies these have at most 28 tokens, so that one wrong slot moves most results."""
LONG = [prompt(length, length) for length in (CHUNK + 2331, 4100, 2700, 2030)]
"""The first has a second chunk that fits the large graph. The last passes top-k in decode."""
LARGE_SAMPLE = [prompt(28, f"sample {number}") for number in range(96)]
MARGIN, LARGE_SAMPLE_MARGIN = 1.5, 1.2
"""Against an exact judge, stock scores the same tokens as we do. Chance then moves the ratio of two
medians by about 10% with 300 tokens, and by 4% with the large sample."""
MARGIN_ON_OTHER_TOKENS = 2
"""Where stock's prefill is the judge, only stock's decode shows what rounding does. That is on
other tokens than ours, and its four long replies leave more to chance."""
CLOSE = 0.3
"""Unrelated log-probabilities would differ by about 1."""


def by_transformers(checkpoint):
    model = hy4_oracle.exact_model(checkpoint).cuda()
    return lambda sequences: [own for own, _ in own_and_best_logprobs(model, sequences)]


def with_exact_attention(stock, switches, sequences):
    """With sinks, stock decodes with its prefill kernel, so the two would share its rounding."""
    switches.write_text("exact")
    judged = as_prompts(stock, sequences)
    switches.write_text("")
    return judged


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
    """One server's short and long replies, and what the judge makes of them."""

    def __init__(self, server, short, long):
        self.server, self.short, self.long = server, short, long

    @classmethod
    def of(cls, server):
        return cls(server, replies(server, SHORT, FEW), replies(server, LONG, MANY))

    def scored_by(self, server):
        """Return the same sequences, with the log-probabilities of another server's prefill."""

        def again(sequences, decoded):
            return sequences, [own[-len(decoded[0]) :] for own in as_prompts(server, sequences)]

        return Traffic(server, again(*self.short), again(*self.long))

    def judge_by(self, judge):
        self.judged_short, self.judged_long = judge(self.short[0]), judge(self.long[0])
        return self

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

    def in_a_short_turn(self):
        """The prompt's last chunk is so short that a small graph pads it."""
        end = CHUNK + TURN
        (own,) = as_prompts(self.server, [self.long[0][0][: end + 1]])
        return {"a short turn": median_distance([own[CHUNK:]], [self.judged_long[0][:end]])}

    def in_short_prefills(self, count):
        pairs = [self.short[0][first : first + 2] for first in range(0, count, 2)]
        short = [own for pair in pairs for own in as_prompts(self.server, pair)]
        return {"short prefill": median_distance(short, self.judged_short[:count])}


def in_the_large_sample(server, stock, judge):
    """Return the failure, if any. Short rows are where sinks weigh most."""
    with ThreadPoolExecutor(2) as pool:
        scored = pool.map(as_prompts, (server, stock), (LARGE_SAMPLE, LARGE_SAMPLE))
        judged = judge(LARGE_SAMPLE)
    ours, stocks = ({"large sample": median_distance(own, judged)} for own in scored)
    return beyond(limits(LARGE_SAMPLE_MARGIN, stocks), "ours", ours)


def against_an_exact_judge(server, stock, judge):
    """Return our traffic, and how far it may be from the judge in each stretch."""
    ours = Traffic.of(server).judge_by(judge)
    same = ours.scored_by(stock).judge_by(judge)
    return ours, limits(MARGIN, same.in_decode() | same.in_prefill())


def against_stock(server, stock, judge):
    """Stock's prefill is the judge here, so only its decode can show an error."""
    with ThreadPoolExecutor(2) as pool:
        ours, stocks = pool.map(Traffic.of, (server, stock))
    found = stocks.judge_by(judge).in_decode()
    found["short prefill"] = found["short decode"]
    found |= dict.fromkeys(("under top-k", "past top-k", "after a prefix"), found["long decode"])
    return ours.judge_by(judge), limits(MARGIN_ON_OTHER_TOKENS, found)


def limits(margin, by_stock):
    print("stock", by_stock, flush=True)
    assert 0 < min(by_stock.values()) <= max(by_stock.values()) < CLOSE
    return {name: margin * distance for name, distance in by_stock.items()}


def beyond(limits, label, found):
    print(label, found, flush=True)
    return {name for name, distance in found.items() if not distance <= limits[name]}


def forms_of(case):
    """Return the probe's switches for each form of prefill that the model has."""
    has_indexer = case.kind != "hy4-flash"
    scores = " scores" * (has_indexer and case.ranks > 1)
    forms = {"gathered": True, f"masked{scores}": has_indexer, f"split{scores}": case.ranks > 1}
    return [words for words, exists in forms.items() if exists]


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_as_near_to_the_judge_as_stock_and_a_wrong_slot_or_sink_is_not(
    case, serve, switches, tiny_model, tmp_path
):
    start = partial(serve, arch=case.tiny, base_flags="", PROBE_GATED="1")
    server = start("nsa_plugin", case.our_flags(), **accepting(3), **VERIFY, **WARN, **switches.env)
    (stocks_switches := tmp_path / "stock's switches").touch()
    stock = start("dsa", case.stock_flags(), PROBE_SWITCHES=str(stocks_switches))
    failures = {}
    if case.kind == "hy4":
        judge = by_transformers(tiny_model(case.tiny))
        failures["large sample"] = in_the_large_sample(server, stock, judge)
        ours, allowed = against_an_exact_judge(server, stock, judge)
    elif case.kind == "hy4-flash":
        judge = partial(with_exact_attention, stock, stocks_switches)
        ours, allowed = against_an_exact_judge(server, stock, judge)
    else:
        judge = partial(as_prompts, stock)
        ours, allowed = against_stock(server, stock, judge)
    failing = partial(beyond, allowed)

    before, failures["decode"] = server.state(), failing("decode", ours.in_decode())
    for words in forms_of(case):
        switches.set(words)
        failures[words] = failing(words, ours.in_prefill())
    batches = prefill_batches(server)[-8:]
    switches.set("gathered")
    with_few_tokens = {"a short turn": 2 * allowed["after a prefix"]}
    failures["a short turn"] = beyond(with_few_tokens, "gathered", ours.in_a_short_turn())
    after = server.state()
    print(after["nsa_plugin"], *batches, sep="\n", flush=True)

    faults = {}
    for word in ("slot",) if case.kind == "gigachat4" else ("slot", "sink"):
        switches.set(f"gathered {word}")
        sequences, decoded = replies(server, SHORT[:8], FEW // 2)  # each mismatch takes time
        found = {"short decode": median_distance(decoded, judge(sequences))}
        faults[word] = failing(f"a wrong {word}", found | ours.in_short_prefills(2))
    if case.kind == "hy4" and case.ranks > 1:
        trained = with_sinks(tiny_model(case.tiny), tmp_path / "trained", lambda own: own.flip(0))
        assert server.request("/update_weights_from_disk", {"model_path": str(trained)})["success"]
        switches.set("split")
        assert {"short prefill", "under top-k"} <= failing("by the old sinks", ours.in_prefill())
        ours.judge_by(by_transformers(trained))
        failures["new sinks"] = failing("split, with new sinks", ours.in_prefill())

    assert not any(failures.values()), failures
    assert all(own == {"short decode", "short prefill"} for own in faults.values()), faults
    assert_only_the_faults_were_reported(server, after["nsa_plugin"])
    compiled = after["probe"]["compiles"][len(before["probe"]["compiles"]) :]
    assert [name for name in compiled if "nsa_plugin" in name] == []
    assert_served_by_plugin(server)
    assert_our_kernels_ran(case, before["nsa_plugin"], after["nsa_plugin"], batches)


def assert_only_the_faults_were_reported(server, status):
    """`status` is from before the faults."""
    assert status["mismatches"] == status["broken_checks"] == 0
    assert sum(status["verified"].values()) > 20
    assert re.search(r"layer \d attention\[row \d", server.output())


def assert_our_kernels_ran(case, before, status, batches):
    """The prefills in each form lie between the two states, and `batches` are the last form's."""
    counts, splits = Counter(status["batches"]) - Counter(before["batches"]), case.ranks > 1
    for form in ("gathered", "split") if splits else ("gathered",):
        assert counts[f"attention {form}"] >= 8 and f"{form} attention" in status["verified_calls"]
    if case.kind != "gigachat4":  # stock attends densely to the short prompts of its draft
        assert "attention stock" not in status["batches"]
    if case.kind == "hy4-flash":
        return
    assert counts["attention masked"] == 2 and counts["scores split"] >= 4 * splits
    assert counts["scores paged"] >= 1
    assert [batch.in_graph for batch in batches] == [False] + [True] * 7
    running = {report["feature"] for report in status["features"] if report["active"]}
    assert running >= {
        "masked attention in prefill graphs",
        "prefill graphs that break only for attention's kernel",
        "the indexer beside attention's queries",
    }
    assert ("the float32 router on the tensor cores" in running) == (case.kind == "hy4")

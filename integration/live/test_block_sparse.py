"""MiniMax and Qwen on live servers, against transformers and against stock.

A server takes a minute to start, so one test gives it all of `block_sparse_traffic`. Ours has the
verifier on, and NaN in all of its sparse layers' caches that it has not written itself.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from integration.live import block_sparse_traffic as traffic
from integration.live.block_sparse_oracle import exact_model
from integration.live.block_sparse_servers import CASES, DENSE, EVERY_COUNT_ACCEPTED
from integration.live.conversations import text
from integration.live.oracle import own_and_best_logprobs, served_logprobs
from integration.live.traffic import VERIFY, WARN, assert_nothing_found, prefill_batches
from nsa_plugin.settings import SELECT

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
CLOSE = 0.2
"""Unrelated log-probabilities would differ by about 0.5 or more."""
FEW_TOKENS = 200
LONG = (traffic.LONG_PROMPTS, traffic.LONG_REPLIES)


def margin(count):
    """Chance moves a ratio of two medians by about 1.7 over the root of the count."""
    return 1.2 + 6 / count**0.5


def summary(distances):
    return f"{distances.median():.4f} in the median and {distances.mean():.4f} in the mean"


class Comparison:
    """Sends both servers the same requests, and notes where ours is further from transformers."""

    def __init__(self, ours, stock, checkpoint):
        self.ours, self.stock, self.model = ours, stock, exact_model(checkpoint).cuda()
        self.groups, self.stocks_errors, self.too_far = {}, {}, set()

    def by_transformers(self, sequences):
        return [own for own, _ in own_and_best_logprobs(self.model, sequences)]

    def by_stock(self, sequences):
        return served_logprobs(self.stock, sequences, 1)[1]

    def send(self, requests):
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(requests, self.ours)
            errors = traffic.distances(requests(self.stock), self.by_transformers)
            for name, own in errors.items():
                print(f"{name}, {len(own)} tokens: stock's error is {summary(own)}", flush=True)
            groups = sent.result()
        assert all(own.median() < CLOSE for own in errors.values())
        self.stocks_errors |= errors
        self.groups |= groups
        self.too_far |= self.far_from_transformers(groups)

    def yardstick(self, name):
        """Return stock's error. In a small group, its luck and its own faults are capped."""
        errors = self.stocks_errors[name]
        if len(errors) < FEW_TOKENS:
            usual = self.stocks_errors[traffic.LONG_TURNS].median()
            return errors.median().clamp(0.7 * usual, 1.5 * usual)
        return errors.median()

    def far_from_transformers(self, groups):
        far = set()
        for name, errors in traffic.distances(groups, self.by_transformers).items():
            limit = margin(len(errors)) * self.yardstick(name)
            print(f"{name}: our error is {summary(errors)}; the limit is {limit:.4f}", flush=True)
            if not (errors.isfinite().all() and errors.median() <= limit):
                far.add(name)
        return far

    def far_from_stock(self, groups, factor):
        """Stock scores our long requests again. Most logits are equal, so this compares means."""
        far, long = set(), {name: groups[name] for name in LONG}
        for name, gaps in traffic.distances(long, self.by_stock).items():
            limit = factor * self.stocks_errors[name].mean()
            print(f"{name}: from stock by {summary(gaps)}; the limit is {limit:.4f}", flush=True)
            if not gaps.mean() <= limit:
                far.add(name)
        return far


def start_both(case, serve, switches, checkpoint, tmp_path):
    env = VERIFY | WARN | switches.env | {"PROBE_BLOCK_SPARSE": "1"}
    env |= EVERY_COUNT_ACCEPTED if case.has_drafts else {}
    env |= {} if case.backend == "nsa_plugin" else {SELECT: "1"}
    flags = case.our_flags(tmp_path / "draft", checkpoint)
    print(flags)
    ours = serve(case.backend, flags, case.tiny, base_flags="", **env)
    return ours, serve(DENSE, case.yardstick_flags(), case.tiny, base_flags="")


def assert_all_was_ours(server, case):
    state, batches = server.state(), prefill_batches(server)
    status = state["nsa_plugin"]
    print(status, state["probe"], sep="\n", flush=True)
    assert status["backends"] and all(
        name.startswith("Plugin") for name in status["backends"].values()
    )
    assert status["batches"]["top-k blocks"] and status["batches"]["attention block_sparse"]
    assert "attention stock" not in status["batches"]
    assert ("scores split" in status["batches"]) == case.has_two_ranks
    assert {"block selection", "gathered pages", "attention"} <= status["verified_calls"].keys()
    assert status["verified"]["target_verify" if case.has_drafts else "decode"] > 40
    assert_nothing_found(server)
    assert "filled the caches with NaN" in server.output()
    assert any(min(batch.cached) and batch.others_decoding for batch in batches)
    assert any(batch.in_graph and min(batch.cached) for batch in batches) == case.has_prefill_graphs
    if not case.has_drafts and case.tiny.startswith("minimax"):
        assert {(1,), (2,)} <= {tuple(batch.new) for batch in batches}


@pytest.mark.parametrize("name", CASES)
def test_as_near_to_transformers_as_stock_and_one_wrong_block_is_not(
    name, serve, tiny_model, switches, tmp_path
):
    case = CASES[name]
    checkpoint = tiny_model(case.tiny)
    ours, stock = start_both(case, serve, switches, checkpoint, tmp_path)
    both = Comparison(ours, stock, checkpoint)
    together, factor = (160, 1.15) if case.is_all_bf16 else (32, 2)
    long_requests = partial(traffic.shrinking_batch, together=together)

    switches.set("nan scores")
    both.send(traffic.prompt_alone)
    both.send(traffic.conversations)
    both.send(long_requests)
    both.send(traffic.edges_of_blocks)
    both.send(traffic.growing_past_the_budget)
    if not case.has_drafts:  # with a draft, the prefix cache gives a turn other rows
        both.send(traffic.as_many_rows_as_kv_heads)
    traffic.abort_three_chunks(ours, switches)
    both.send(traffic.three_chunks)
    far_from_stock = both.far_from_stock(both.groups, factor)
    assert_all_was_ours(ours, case)
    assert both.too_far == far_from_stock == set()

    print("with one wrong block:")
    switches.set("scores block")
    if case.is_all_bf16:
        wrong = long_requests(ours)
        assert both.far_from_transformers(wrong) | both.far_from_stock(wrong, factor) >= set(LONG)
    else:
        ours.generate([text(2 * traffic.BUDGET - 100, "wrong")], [4])
    assert ours.state()["nsa_plugin"]["mismatches"] > 0

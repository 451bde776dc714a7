"""V4.1's selection on two ranks, past the 16,384 tokens from which it filters candidates.

The probe's judge scores sampled rows of every forward pass in float64: see `v41_judge`.
"""

import re
from collections import defaultdict

import pytest

from integration.live.test_deterministic import active
from integration.live.traffic import VERIFY, WARN, answers, prompt

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
FLAGS = (
    "--tp-size 2 --chunked-prefill-size 2048 --max-total-tokens 262144 --skip-tokenizer-init "
    "--cuda-graph-bs-decode 1 4"
)
DSPARK = "--speculative-algorithm DSPARK --speculative-dspark-block-size 5"
GRAPHS = "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 512 1536 2048"
"""The first captures the index queries, and the last runs its tail from stock's further graphs."""
CANDIDATES, TOLERANCE = 16_384, 0.1
"""The judge projects the queries again, and a few of their channels then round the other way."""
LONG = prompt(CANDIDATES + 8000, "long")
ROLES = ("full", "publishing", "among candidates")
OURS = {"FP4 selection in prefill", "FP4 selection in decode", "fused replay metadata"}


class Judged:
    def __init__(self, server):
        self.server, self._read = server, len(server.state()["judged"])

    def since_last(self, title):
        """Return the worst errors by (kind, role), where a row had candidates to choose among.

        Those of shorter rows are under "short".
        """
        findings, errors = self.server.state()["judged"], defaultdict(list)
        for each in findings[self._read :]:
            kind = each["kind"] + " in a graph" * each["in_graph"]
            errors[kind if each["tokens"] > CANDIDATES else "short", each["role"]].append(
                each["error"]
            )
        self._read = len(findings)
        for (kind, role), own in sorted(errors.items()):
            facts = f"{own.count(0)} of {len(own)} rows exact, and the worst {max(own):.4f} off"
            print(f"{title}, {kind}, {role}: {facts}")
        return {key: max(own) for key, own in errors.items()}


def assert_right(worst, *kinds):
    """The layer with the full top-k comes before the tail."""
    for kind in kinds:
        assert worst.keys() >= {(kind, role) for role in ROLES["tail" in kind :]}
    assert max(worst.values()) < TOLERANCE


def assert_wrong(worst, *kinds):
    assert min(worst[kind, "among candidates"] for kind in kinds) > 2 * TOLERANCE
    assert max(error for (_, role), error in worst.items() if role == "full") < TOLERANCE


def turns(server, seed, reply=4):
    """Send turns on the cached prefix: alone, and then beside short requests in a padded batch."""
    for new in (300, 1300):
        answers(server, [LONG + prompt(new, f"{seed} {new}")], [reply])
    together = [prompt(1, seed), LONG + prompt(90, seed), prompt(1100, seed + 1)]
    answers(server, together, [reply, reply + 2, reply + 4])


def whole_chunks(server, seed):
    """Where a prompt's own log-probabilities are wanted, every layer has all of its rows."""
    tokens = [LONG + prompt(900, seed)]
    server.generate(tokens, [1], return_logprob=True, logprob_start_len=len(LONG))


def test_with_dspark_in_graphs_every_selection_is_right_and_a_wrong_block_is_not(serve, switches):
    env = VERIFY | WARN | switches.env | {"PROBE_JUDGE": "1"}
    server = serve("nsa_plugin", f"{FLAGS} {DSPARK} {GRAPHS}", "v4.1:16", **env)
    judged, kinds, found = Judged(server), ("tail in a graph", "verify in a graph"), {}
    for seed, words in enumerate(("", "scores")):
        switches.set(words)
        server.flush_cache()
        answers(server, [LONG], [4])
        turns(server, seed)
        whole_chunks(server, seed)
        found[words] = judged.since_last("split" if words else "whole")
    status = server.state()["nsa_plugin"]
    print(status)
    switches.set("scores block")
    turns(server, 5, reply=12)
    spoilt = judged.since_last("with a wrong block")

    for worst in found.values():
        assert_right(worst, *kinds, "prefill in a graph")
    assert active(server) >= OURS | {"FP4 selection in prefill graphs"}
    assert status["mismatches"] == status["broken_checks"] == 0
    checked = {"selection", "candidate blocks", "selection among candidates"}
    assert status["verified_calls"].keys() >= checked | {"other ranks' selection"}
    assert status["verified"]["target_verify"] >= status["batches"]["metadata fused"] > 20
    assert status["batches"]["scores split"] and status["ranks"]["all_gathers"]
    assert_wrong(spoilt, *kinds)
    for mode in ("prefill", "target_verify"):
        assert re.search(rf"mode {mode}, .* layer 3 selection", server.output())


def test_without_a_draft_long_rows_are_right_and_nothing_waits_for_the_gpu(serve, switches):
    """Past 65,536 tokens, the full top-k goes by blocks too. Five requests exceed the graphs."""
    server = serve("nsa_plugin", FLAGS, "v4.1:16", **switches.env, PROBE_JUDGE="1")
    judged = Judged(server)
    switches.set("no-wait")
    answers(server, [LONG + prompt(48_000, 0)], [4])
    turns(server, 0)
    whole_chunks(server, 0)
    answers(server, [LONG + prompt(9, seed) for seed in range(5)], [4] * 5)
    whole = judged.since_last("whole")
    switches.set("scores")
    turns(server, 1)
    whole_chunks(server, 1)
    split = judged.since_last("split")
    switches.set("block")
    turns(server, 2, reply=16)
    spoilt = judged.since_last("with a wrong block")
    print(server.state()["nsa_plugin"])

    assert_right(whole, "tail", "prefill", "decode", "decode in a graph")
    assert_right(split, "tail", "prefill")
    assert active(server) >= OURS
    assert_wrong(spoilt, "tail", "decode in a graph")

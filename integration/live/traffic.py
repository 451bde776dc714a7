"""Requests for the live tests, and what is compared in the replies."""

import random
from types import SimpleNamespace

VERIFY = {"NSA_PLUGIN_VERIFY": "1"}
WARN = {"NSA_PLUGIN_ON_MISMATCH": "warn"}
NO_FAST_PATH = {"NSA_PLUGIN_FAST": "0"}
"""V3.2 and GLM then give stock's bits."""
NO_GRAPHS = "--cuda-graph-backend-decode disabled"
PREFILL_GRAPHS = "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 64 4096"


def prompt(length, seed):
    dice = random.Random(seed)
    return [dice.randrange(2, 4096) for _ in range(length)]


def accepting(tokens):
    """Make each round accept this many of the draft's own tokens, so that they reach the output."""
    return {
        "SGLANG_SIMULATE_ACC_LEN": str(tokens),
        "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
    }


def answers(server, prompts, new_tokens):
    """Return each request's (log-probability, token) pairs, and the replies' other facts."""
    replies = server.generate(prompts, new_tokens, return_logprob=True)
    facts = [reply["meta_info"] for reply in replies]
    pairs = [[tuple(entry[:2]) for entry in fact["output_token_logprobs"]] for fact in facts]
    assert [len(own) for own in pairs] == list(new_tokens)
    return pairs, facts


def under_topk(server):
    """Eleven requests through eight places, ending at different times; then prefix hits.

    Graphs exist for 1, 4 and 8 requests, so most batches are padded.
    """
    lengths = [300, 61, 1, 127, 700, 250, 64, 1500, 190, 33, 511]
    prompts = [prompt(length, length) for length in lengths]
    first, _ = answers(server, prompts, [12 + 29 * index % 70 for index in range(len(prompts))])
    longer = [prompts[index] + prompt(9, index) for index in (0, 4, 7)]
    second, facts = answers(server, longer, [20, 40, 30])
    assert all(fact["cached_tokens"] >= 256 for fact in facts)
    return first + second


def past_topk(server):
    """Two requests past 2,048 tokens, and one that crosses it."""
    return answers(server, [prompt(n, n) for n in (3000, 2030, 2400)], [64, 48, 32])[0]


def tokens(results):
    return [[token for _, token in pairs] for pairs in results]


def prefill_batches(server):
    """Return what the probe has noted of each prefill batch so far: see `batch_log`."""
    return [SimpleNamespace(**batch) for batch in server.state()["prefill_batches"]]


def assert_nothing_found(server):
    status = server.state()["nsa_plugin"]
    assert sum(status["verified"].values()) + sum(status["verified_calls"].values()) > 0
    assert status["mismatches"] == status["broken_checks"] == 0


def assert_served_by_plugin(server):
    """Parity and verified replays do not show this: stock, audited, has both."""
    backends = server.state()["nsa_plugin"]["backends"]
    assert backends and all(name.startswith("Plugin") for name in backends.values())


def assert_every_replay_verified(server, kinds):
    """The probe counts replays in torch, apart from the plugin."""
    state = server.state()
    verified = state["nsa_plugin"]["verified"]
    print(f"verified {verified} of {state['probe']['replays']} replays")
    assert set(verified) == set(kinds)
    assert sum(verified.values()) == state["probe"]["replays"] > 20

"""How far two servers' log-probabilities are from each other, for the same prompts."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from nsa_plugin.local_server.server import Server

SCORED_TOKENS = 256
"""These are the last of each prompt, which see the most context."""
REPLY_TOKENS = 32


class Scores(NamedTuple):
    prompt: list[float]
    """The log-probabilities that prefill gave the prompt's last tokens."""
    reply: list[tuple[float, int]]
    """Each generated token's log-probability, and the token."""


class Distance(TypedDict):
    """The absolute differences of log-probabilities, in nats."""

    mean: float
    max: float
    tokens: int


def score(server: Server, prompt: Sequence[int]) -> Scores:
    """Prefill all of the prompt afresh, and generate a short reply."""
    server.flush_cache()
    start = max(0, len(prompt) - SCORED_TOKENS - 1)
    (reply,) = server.generate(
        [prompt], [REPLY_TOKENS], return_logprob=True, logprob_start_len=start
    )
    # The first token that SGLang lists has no log-probability.
    given = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    generated = [(entry[0], entry[1]) for entry in reply["meta_info"]["output_token_logprobs"]]
    values = given + [value for value, _token in generated]
    if not all(value is not None and math.isfinite(value) for value in values):
        raise ChildProcessError(f"a log-probability is not finite after {len(prompt):,} tokens")
    return Scores(given, generated)


def distances(ours: Scores, stocks: Scores) -> dict[str, Distance]:
    """Compare prefill, and decode for as long as both replies have the same tokens.

    A reply's first token comes from prefill, so decode is left out if they part by the second.
    """
    replies = zip(ours.reply, stocks.reply, strict=True)
    shared = list(itertools.takewhile(lambda pair: pair[0][1] == pair[1][1], replies))
    differences = {
        "prefill": [abs(a - b) for a, b in zip(ours.prompt, stocks.prompt, strict=True)],
        "decode": [abs(a - b) for (a, _), (b, _) in shared[1:]],
    }
    return {
        phase: Distance(mean=statistics.fmean(values), max=max(values), tokens=len(values))
        for phase, values in differences.items()
        if values
    }

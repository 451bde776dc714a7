"""How far two servers' log-probabilities are from each other, and whether that is too far."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from nsa_plugin.local_server.server import Server

SCORED_TOKENS = 256
"""These are the last of each prompt, which see the most context."""
REPLY_TOKENS = 32
TIMES_STOCKS_OWN = 4
SHARE_OF_SPREAD = 0.1
"""Stock can agree with itself to the bit. So a distance is also allowed to reach this share of the
standard deviation among the prompt's log-probabilities. Unrelated values are about 1.1 apart."""
_JUDGED = ("prefill", "decode_against_prefill")
"""A wrong decode soon leaves stock's tokens, so "decode" can have too few to tell."""


class Scores(NamedTuple):
    prompt: list[float]
    """The log-probabilities that prefill gave the prompt's last tokens."""
    reply: list[tuple[float, int]]
    """Each generated token's log-probability, and the token."""
    prefilled_reply: list[float]
    """The log-probabilities of the same tokens, when they are prefilled after the prompt."""


class Distance(TypedDict):
    """The absolute differences of log-probabilities, in nats."""

    mean: float
    max: float
    tokens: int


def score(server: Server, prompt: Sequence[int]) -> Scores:
    """Prefill all of the prompt afresh, generate a short reply, and prefill both once more."""
    facts = _run(server, prompt, SCORED_TOKENS, REPLY_TOKENS)
    generated = [(entry[0], entry[1]) for entry in facts["output_token_logprobs"]]
    again = _run(server, [*prompt, *(token for _, token in generated)], len(generated), 1)
    scores = Scores(_given(facts), generated, _given(again))
    values = [*scores.prompt, *(value for value, _token in generated), *scores.prefilled_reply]
    if not all(value is not None and math.isfinite(value) for value in values):
        raise ChildProcessError(f"a log-probability is not finite after {len(prompt):,} tokens")
    return scores


def _run(server: Server, prompt: Sequence[int], scored: int, new_tokens: int) -> dict[str, Any]:
    server.flush_cache()
    start = max(0, len(prompt) - scored - 1)
    (reply,) = server.generate([prompt], [new_tokens], return_logprob=True, logprob_start_len=start)
    return reply["meta_info"]


def _given(facts: Mapping[str, Any]) -> list[float]:
    """The first token that SGLang lists has no log-probability."""
    return [entry[0] for entry in facts["input_token_logprobs"][1:]]


def distances(ours: Scores, stocks: Scores) -> dict[str, Distance]:
    """Compare prefill with stock's, and decode with stock's and with the server's own prefill.

    Two replies can be compared for as long as they have the same tokens. A reply's first token
    comes from prefill, so "decode" is left out if they part by the second.
    """
    replies = zip(ours.reply, stocks.reply, strict=True)
    shared = list(itertools.takewhile(lambda pair: pair[0][1] == pair[1][1], replies))
    decoded = [value for value, _token in ours.reply]
    differences = {
        "prefill": _gaps(zip(ours.prompt, stocks.prompt, strict=True)),
        "decode": _gaps((a, b) for (a, _), (b, _) in shared[1:]),
        "decode_against_prefill": _gaps(zip(decoded[1:], ours.prefilled_reply[1:], strict=True)),
    }
    return {
        phase: Distance(mean=statistics.fmean(values), max=max(values), tokens=len(values))
        for phase, values in differences.items()
        if values
    }


def _gaps(pairs: Iterable[tuple[float, float]]) -> list[float]:
    return [abs(a - b) for a, b in pairs]


def limit(stocks: Scores, own: Mapping[str, Distance]) -> float:
    """Return the largest mean distance that rounding explains, given stock's from itself."""
    noise = max(distance["mean"] for distance in own.values())
    return max(TIMES_STOCKS_OWN * noise, SHARE_OF_SPREAD * statistics.pstdev(stocks.prompt or [0]))


def too_far(found: Mapping[str, Distance], most: float) -> list[str]:
    """Return the phases whose mean distance is past the limit."""
    return [phase for phase in _JUDGED if phase in found and found[phase]["mean"] > most]

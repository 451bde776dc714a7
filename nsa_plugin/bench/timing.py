"""Time one run of a first token, a turn or a decode round, in milliseconds."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nsa_plugin.bench.client import Client
from nsa_plugin.bench.handshake import TIMED, Batch
from nsa_plugin.bench.loads import Load

ROUND_TOKENS = 64
"""Each request generates this many while rounds are timed, one in each round."""
REAL_ROUND_TOKENS = 192
"""Each generates this many where drafts can be accepted, so that there are still enough rounds."""
_SETTLING_TOKENS = 6


class Turn(NamedTuple):
    wall_ms: float
    host_ms: float
    in_graph: bool


class Decoding(NamedTuple):
    round_ms: float
    token_ms: float
    acceptance: float | None
    """This is how many tokens a round gave a request, where drafts were really verified."""


def first_token_ms(client: Client, load: Load) -> float:
    prompts = client.fresh_prompts(load)
    start = time.perf_counter()
    client.generate(prompts, 1)
    return (time.perf_counter() - start) * 1000


def turn(client: Client, load: Load) -> Turn:
    prompts, request_id = client.turn_prompts(load), client.new_id(TIMED)
    start = time.perf_counter()
    replies = client.generate(prompts, 1, request_id)
    wall_ms = (time.perf_counter() - start) * 1000
    confirm_turn(replies, load)
    prefills = [batch for batch in client.batches(request_id) if batch["is_prefill"]]
    host_ms = sum(batch["host_ms"] for batch in prefills)
    return Turn(wall_ms, host_ms, all(batch["in_graph"] for batch in prefills))


def confirm_turn(replies: Sequence[dict[str, Any]], load: Load) -> None:
    """Raise unless every request found all of its prefix in the cache, and nothing after it."""
    for reply in replies:
        if (found := reply["meta_info"]["cached_tokens"]) != load.tokens:
            raise ChildProcessError(
                f"a request found {found:,} tokens in the prefix cache, and not {load.tokens:,}, "
                f"so this was no turn of {load.name()}"
            )


def simulated_decoding(client: Client, load: Load) -> Decoding:
    """Time a server on which every round yields one token."""
    token_ms, _replies = _stream(client, load, ROUND_TOKENS)
    return Decoding(token_ms, token_ms, None)


def real_decoding(client: Client, load: Load) -> Decoding:
    """A stream does not tell how many rounds its tokens took, so the worker times those."""
    request_id = client.new_id(TIMED)
    token_ms, replies = _stream(client, load, REAL_ROUND_TOKENS, request_id)
    verified = sum(reply.get("spec_verify_ct", 0) for reply in replies)
    if not verified:
        return Decoding(token_ms, token_ms, None)
    # The first round may wait for prefills, and the next is launched while that one runs.
    starts = [batch["began_ms"] for batch in full_rounds(client.batches(request_id))[2:]]
    if len(starts) < 2:
        raise _not_side_by_side(load)
    decoded = sum(reply["completion_tokens"] - 1 for reply in replies)  # prefill gives the first
    return Decoding((starts[-1] - starts[0]) / (len(starts) - 1), token_ms, decoded / verified)


def full_rounds(batches: Sequence[Batch]) -> list[Batch]:
    """Return the decode rounds that have the most requests."""
    rounds = [batch for batch in batches if not batch["is_prefill"]]
    most = max((batch["requests"] for batch in rounds), default=0)
    return [batch for batch in rounds if batch["requests"] == most]


def _stream(
    client: Client, load: Load, tokens: int, request_id: str | None = None
) -> tuple[float, list[dict[str, Any]]]:
    """Return a token's time while every request is decoding, and each reply's last facts."""
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
    body = {"input_ids": client.cached_prompts(load), "sampling_params": sampling, "stream": True}
    facts: list[dict[str, Any]] = [{"completion_tokens": 0}] * load.requests
    arrivals = []
    for line in client.server.lines("/generate", body | {"rid": request_id}):
        if not line.startswith(b"data: {"):
            continue
        reply = json.loads(line.removeprefix(b"data: "))
        if "error" in reply:
            raise ChildProcessError(f"SGLang refused the load: {reply['error']}")
        facts[reply.get("index", 0)] = reply["meta_info"]
        if reply.get("index", 0) == 0:
            progress = [each["completion_tokens"] for each in facts]
            if min(progress) >= _SETTLING_TOKENS and max(progress) <= tokens - _SETTLING_TOKENS:
                arrivals.append((time.perf_counter(), statistics.fmean(progress)))
    if len(arrivals) < 2:
        raise _not_side_by_side(load)
    (began, first), (ended, last) = arrivals[0], arrivals[-1]
    return (ended - began) / (last - first) * 1000, facts


def _not_side_by_side(load: Load) -> ChildProcessError:
    return ChildProcessError(
        f"the {load.requests} requests never decoded side by side, so no round was timed. "
        "Leave the prefix cache on, and let the server run that many at once"
    )

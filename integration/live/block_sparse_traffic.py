"""Requests that are hard on block-sparse attention, and their distance from a judge.

Each function that takes a server returns named groups of log-probabilities. Groups are judged one
by one, so that a fault in a few hundred tokens cannot hide among thousands of right ones.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from integration.live.conversations import STRETCHES, hold_conversations, text
from integration.live.traffic import prefill_batches

BUDGET = 2048
"""Both families attend to about so many tokens. Shorter requests select all that they have."""
CHUNK = 2048
THREE_CHUNKS = text(2 * CHUNK + 300, "aborted")
LONG_TURNS = "later prompts, past the budget"
LONG_PROMPTS, LONG_REPLIES = "long prompts", "replays of 4 and 3"


class Scored(NamedTuple):
    tokens: list
    logprobs: dict
    """By the token's place."""

    def within(self, start, end=2**30):
        kept = {place: own for place, own in self.logprobs.items() if start <= place < end}
        return Scored(self.tokens, kept)


def scored(server, prompts, new_tokens, **options):
    """Return each request's reply, and its prompt if the options ask for that too."""
    results = []
    replies = server.generate(prompts, new_tokens, return_logprob=True, **options)
    for prompt, reply in zip(prompts, replies, strict=True):
        given, made = (reply["meta_info"][f"{part}_token_logprobs"] for part in ("input", "output"))
        tokens, entries = prompt + [entry[1] for entry in made], given[1:] + made
        first = len(tokens) - len(entries)
        results.append(Scored(tokens, {first + i: entry[0] for i, entry in enumerate(entries)}))
    return results


def conversations(server):
    """Turns on cached prefixes, while others decode.

    The start of a first prompt is left to `prompt_alone`. With FP8 KV, its error depends on
    whether another request in its batch has a prefix, and so on the order of arrival.
    """
    server.flush_cache()
    held, groups = hold_conversations(server), {}
    for stretch in STRETCHES:
        each = [Scored(own.tokens, own.logprobs[stretch]) for own in held]
        if stretch != "first prompts":
            groups[f"{stretch}, under the budget"] = [own.within(0, BUDGET) for own in each]
        groups[f"{stretch}, past the budget"] = [own.within(BUDGET) for own in each]
    return groups


def prompt_alone(server):
    """In a batch without any prefix, Qwen attends to keys that are not yet rounded to FP8."""
    server.flush_cache()
    return {"a prompt alone": scored(server, [text(1500, "alone")], [1], logprob_start_len=0)}


def shrinking_batch(server, together):
    """One graph replays 4 long requests, then 3, and at last 1. Their tails have every length.

    `together` is how many tokens the 3 generate before two of them end.
    """
    server.flush_cache()
    lengths = (2704, 3101, 2902, 3303)
    prompts = [text(length, length) for length in lengths]
    each = scored(server, prompts, [16, together, together, together + 32], logprob_start_len=0)
    by_request = list(zip(each, lengths, strict=True))
    return {
        LONG_PROMPTS: [own.within(BUDGET + 256, length) for own, length in by_request],
        LONG_REPLIES: [own.within(length, length + together) for own, length in by_request],
        "replays of 1": [each[-1].within(lengths[-1] + together)],
    }


def edges_of_blocks(server):
    """Prompts of 4 to 7 tokens put a round's drafts at each place in Qwen's second block."""
    server.flush_cache()
    prompts = [text(length, length) for length in (1, 4, 5, 6, 7, 129, 2049)]
    each = scored(server, prompts, [24] * len(prompts))
    return {"a few tokens": each[:5], "one token into a block": each[5:]}


def growing_past_the_budget(server):
    """These prompts need no selection, but their index keys are needed later."""
    server.flush_cache()
    _, growing = scored(server, [text(30, "short"), text(BUDGET - 4, "growing")], [8, 64])
    return {"a reply that passes the budget": [growing.within(BUDGET + 16)]}


def as_many_rows_as_kv_heads(server):
    """Prefills of two rows, and of one. Equal sizes would hide a transposed selection."""
    server.flush_cache()
    prefix = text(2560, "prefix")
    server.generate([prefix], [1])
    return {
        f"{rows}-row turns": [
            scored(server, [prefix + text(rows, f"{rows} {turn}")], [1])[0] for turn in range(12)
        ]
        for rows in (2, 1)
    }


def three_chunks(server):
    """This leaves the prefix cache as it is, so that it can follow `abort_three_chunks`."""
    server.generate([text(CHUNK + 77, "another")], [4])
    each = scored(server, [THREE_CHUNKS], [16], logprob_start_len=2 * CHUNK)
    return {"a third chunk, after an abort": each}


def abort_three_chunks(server, switches):
    """The probe holds the scheduler after the first chunk, until the abort is there."""
    server.flush_cache()
    before, file = len(prefill_batches(server)), Path(switches.env["PROBE_SWITCHES"])
    words, paused = file.read_text(), file.with_suffix(".paused")
    switches.set(f"{words} pause")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, [THREE_CHUNKS], [8], rid=["to-abort"])
        try:
            while not (paused.exists() or reply.done()):
                time.sleep(0.02)
            server.request("/abort_request", {"rid": "to-abort"})
            time.sleep(1)  # the reply does not wait for the message to reach the scheduler
        finally:
            switches.set(words)
        assert reply.result()[0]["meta_info"]["finish_reason"]["type"] == "abort"
    computed = sum(sum(batch.new) for batch in prefill_batches(server)[before:])
    assert CHUNK <= computed < len(THREE_CHUNKS)


def distances(groups, judge):
    """Return each group's distances from the judge, as `conversations.distances` takes it."""
    sequences = list({tuple(own.tokens) for group in groups.values() for own in group})
    judged = dict(zip(sequences, judge(list(map(list, sequences))), strict=True))

    def gaps(own):
        places = torch.tensor(list(own.logprobs), dtype=torch.int64)
        return torch.tensor(list(own.logprobs.values())) - judged[tuple(own.tokens)][places - 1]

    return {name: torch.cat(list(map(gaps, group))).abs() for name, group in groups.items()}

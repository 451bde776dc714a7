"""Agents' traffic: several conversations at once, in which each turn extends a cached prefix."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from integration.live.traffic import prompt
from nsa_plugin.local_server.tiny_architectures import IMAGE_TOKEN

OPENINGS = (600, 900, 1300, 2100, 2600, 700, 4300, 1800)
"""Half of them pass a top-k of 2,048 tokens, and one passes V4-Pro's."""
TURNS = 3
STRETCHES = ("first prompts", "later prompts", "replies")


@dataclass
class Conversation:
    tokens: list = field(default_factory=list)
    logprobs: dict = field(default_factory=lambda: {name: {} for name in STRETCHES})
    """By stretch, and then by the token's place."""
    recomputed: list = field(default_factory=list)
    """For each later turn, how many tokens of its history the prefix cache did not have."""

    def note(self, stretch, first_place, entries):
        self.logprobs[stretch] |= {first_place + i: entry[0] for i, entry in enumerate(entries)}


def text(length, seed):
    return [token - (token == IMAGE_TOKEN) for token in prompt(length, seed)]


def converse(server, index):
    """Only every other conversation has its prompts scored, since that changes V4.1's prefill."""
    own = Conversation()
    for turn in range(TURNS):
        history = len(own.tokens)
        length = 20 + (131 * index + 277 * turn) % 480 if turn else OPENINGS[index]
        own.tokens += text(length, f"conversation {index}, turn {turn}")
        scored = {} if index % 2 else {"logprob_start_len": history}
        count = 14 + (5 * index + 3 * turn) % 13  # so that the conversations fall out of step
        (reply,) = server.generate([own.tokens], [count], return_logprob=True, **scored)
        facts = reply["meta_info"]
        if scored:
            stretch = "later prompts" if turn else "first prompts"
            own.note(stretch, history + 1, facts["input_token_logprobs"][1:])
        if turn:
            own.recomputed.append(history - facts["cached_tokens"])
        own.note("replies", len(own.tokens), facts["output_token_logprobs"])
        own.tokens += [entry[1] for entry in facts["output_token_logprobs"]]
    return own


def hold_conversations(server):
    server.wait()
    with ThreadPoolExecutor(len(OPENINGS)) as pool:
        return list(pool.map(lambda index: converse(server, index), range(len(OPENINGS))))


def distances(conversations, judge):
    """Return the median distance from the judge's log-probabilities, by stretch.

    `judge` takes sequences, and gives the log-probability of each one's tokens but the first.
    """
    judged, medians = judge([own.tokens for own in conversations]), {}
    for stretch in STRETCHES:
        gaps = [
            logprob - float(theirs[place - 1])
            for own, theirs in zip(conversations, judged, strict=True)
            for place, logprob in own.logprobs[stretch].items()
        ]
        medians[stretch] = round(float(torch.tensor(gaps).abs().median()), 4)
    return medians

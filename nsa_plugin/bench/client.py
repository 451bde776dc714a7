"""Make prompts for a running server, put prefixes in its cache, and read back what it ran."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nsa_plugin.bench.handshake import FILL, Batch
from nsa_plugin.bench.loads import Load
from nsa_plugin.local_server.server import Server

Prompts = list[list[int]]
_EXTRA_TOKENS = 2
"""A prompt needs so many more than the prefix that it is to find. Under EAGLE a token is found in
the cache only if the next one matches too, and SGLang never looks up a prompt's last token."""
_FILL_REPLY = 2
"""A request that ends with its prefill keeps a sliding window's KV for all of its last chunk."""
_OWN_TOKENS = 4
"""So many random tokens make a piece of text differ from every other, within its first page."""


class Source(NamedTuple):
    """What prompts are made of."""

    words: Sequence[int]
    """These are the tokens that a random prompt may have."""
    text: Sequence[int] = ()
    """If there is any, prompts are cut from it."""

    def piece(self, tokens: int, dice: random.Random) -> list[int]:
        if not self.text:
            return dice.choices(self.words, k=tokens)
        start = dice.randrange(len(self.text))
        return [self.text[(start + i) % len(self.text)] for i in range(tokens)]

    def unique_piece(self, tokens: int, dice: random.Random) -> list[int]:
        own = dice.choices(self.words, k=min(tokens, _OWN_TOKENS))
        return own + self.piece(tokens - len(own), dice)

    def prompt_to_score(self, tokens: int) -> list[int]:
        """Return a prompt that depends on its length alone."""
        return list(self.text[:tokens]) or self.piece(tokens, random.Random(tokens))


class Client:
    """Every server's client sends the same prompts.

    `batches` is the file in which the server's worker records them. With `fills`, the worker skips
    the model for most of a prefix that is being cached.
    """

    def __init__(self, server: Server, source: Source, batches: Path, fills: bool) -> None:
        self.server, self.source = server, source
        self._batches, self._fills = batches, fills
        self._dice, self._serials = random.Random(0), itertools.count()
        self._cached: Prompts = []

    def fresh_prompts(self, load: Load) -> Prompts:
        """Return prompts of which nothing is in the prefix cache."""
        if self.source.text:  # two pieces of one text can begin alike
            self.server.flush_cache()
        self._cached = []  # these prompts may evict them
        return [self.source.piece(load.tokens, self._dice) for _ in range(load.requests)]

    def cached_prompts(self, load: Load) -> Prompts:
        """Return prompts whose first `load.tokens` are cached, each in pages of its own."""
        tokens = load.tokens + _EXTRA_TOKENS
        if len(self._cached) < load.requests or len(self._cached[0]) != tokens:
            self._cached = []
            self.server.flush_cache()
            prompts = [self.source.unique_piece(tokens, self._dice) for _ in range(load.requests)]
            self._cache(prompts)
            self._cached = prompts
        return self._cached[: load.requests]

    def _cache(self, prompts: Prompts) -> None:
        """Fill the whole chunks, and then prefill the rest of each prompt for real."""
        tokens = len(prompts[0]) - _EXTRA_TOKENS
        chunk = max(self.server.state()["chunked_prefill_size"] or 0, 0) or tokens
        filled = tokens // chunk * chunk if self._fills else 0
        if not filled:
            for prompt in prompts:  # together, long ones could outlast a request's time limit
                self.generate([prompt], 1)
            return
        self.generate([prompt[:filled] for prompt in prompts], _FILL_REPLY, self.new_id(FILL))
        # The oldest is evicted first. Without it, the next request could prefill all for real.
        (reply,) = self.generate(prompts[:1], 1)
        if (found := reply["meta_info"]["cached_tokens"]) < filled - chunk:
            raise ChildProcessError(
                f"the prefix cache kept {found:,} tokens of a prefix of {filled:,}. Leave it on, "
                "and give it room with a larger --max-total-tokens or --swa-full-tokens-ratio"
            )
        if prompts[1:]:
            self.generate(prompts[1:], 1)

    def turn_prompts(self, load: Load) -> Prompts:
        """Return cached prefixes, each followed by tokens that no cached page has there.

        Only the first of those is the same in every run, so that EAGLE finds the whole prefix.
        """
        prefixes = [each[: load.tokens + 1] for each in self.cached_prompts(load)]
        return [each + self.source.unique_piece(load.new - 1, self._dice) for each in prefixes]

    def new_id(self, purpose: str) -> str:
        """Return an ID for a batch of requests. SGLang adds "_0", "_1" and so on to it."""
        return f"{purpose}-{next(self._serials)}"

    def generate(
        self, prompts: Prompts, new_tokens: int, request_id: str | None = None
    ) -> list[dict[str, Any]]:
        return self.server.generate(prompts, [new_tokens] * len(prompts), rid=request_id)

    def batches(self, request_id: str) -> list[Batch]:
        """Return the batches in which the requests of this ID ran, in their order."""
        text = self._batches.read_text() if self._batches.exists() else ""
        lines = [line for line in text.split("\n")[:-1] if f'"{request_id}_' in line]
        if not lines:
            raise ChildProcessError("this SGLang did not let bench watch its batches")
        return list(map(json.loads, lines))

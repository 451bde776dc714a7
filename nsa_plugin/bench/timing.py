"""Time a running server's first tokens and decode rounds, in milliseconds."""

from __future__ import annotations

import json
import random
import time
from collections.abc import Sequence

from nsa_plugin.bench.loads import ROUND_TOKENS, Load
from nsa_plugin.local_server.server import Server

_SETTLING_TOKENS = 6


class Client:
    """Sends prompts that are random, or cut from `text`. Every server gets the same ones."""

    def __init__(self, server: Server, vocabulary: int, text: Sequence[int] = ()) -> None:
        self.server, self._text = server, text
        self._words, self._dice = range(2, vocabulary), random.Random(0)
        self._latest: dict[Load, list[list[int]]] = {}

    def _prompt(self, tokens: int, dice: random.Random) -> list[int]:
        if not self._text:
            return dice.choices(self._words, k=tokens)
        start = dice.randrange(len(self._text))
        return [self._text[(start + i) % len(self._text)] for i in range(tokens)]

    def prompt_to_score(self, tokens: int) -> list[int]:
        """Return a prompt that depends on its length alone."""
        return list(self._text[:tokens]) or self._prompt(tokens, random.Random(tokens))

    def fresh_prompts(self, load: Load) -> list[list[int]]:
        """Return prompts of which nothing is in the prefix cache."""
        if self._text:  # two pieces of one text can begin alike
            self.server.flush_cache()
        prompts = [self._prompt(load.tokens, self._dice) for _ in range(load.requests)]
        self._latest[load] = prompts
        return prompts

    def cached_prompts(self, load: Load) -> list[list[int]]:
        """Return prompts that are in the prefix cache, so that their decoding starts together."""
        prompts = self._latest.get(load) or self.fresh_prompts(load)
        self.server.generate(prompts, [2] * load.requests)
        return prompts

    def first_token_ms(self, load: Load) -> float:
        prompts = self.fresh_prompts(load)
        start = time.perf_counter()
        self.server.generate(prompts, [1] * load.requests)
        return (time.perf_counter() - start) * 1000

    def round_ms(self, prompts: list[list[int]]) -> float:
        """Time the stretch of a streamed reply in which every request is decoding."""
        sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": ROUND_TOKENS}
        body = {"input_ids": prompts, "sampling_params": sampling, "stream": True}
        progress, arrivals = [0] * len(prompts), {}
        for line in self.server.lines("/generate", body):
            if not line.startswith(b"data: {"):
                continue
            reply = json.loads(line.removeprefix(b"data: "))
            if "error" in reply:
                raise ChildProcessError(f"SGLang refused the load: {reply['error']}")
            request = reply.get("index", 0)
            progress[request] = reply["meta_info"]["completion_tokens"]
            settled = min(progress) >= _SETTLING_TOKENS
            if request == 0 and settled and max(progress) <= ROUND_TOKENS - _SETTLING_TOKENS:
                arrivals[progress[0]] = time.perf_counter()
        if len(arrivals) < 2:
            raise ChildProcessError(
                f"the {len(prompts)} requests never decoded side by side, so no round was timed. "
                "Leave the prefix cache on, and let the server run that many at once"
            )
        first, last = min(arrivals), max(arrivals)
        return (arrivals[last] - arrivals[first]) / (last - first) * 1000

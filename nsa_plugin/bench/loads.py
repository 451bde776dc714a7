"""The loads that bench times, as the operator writes them: "32K", or "8x16K"."""

from __future__ import annotations

import re
from typing import NamedTuple

ROUND_TOKENS = 64
"""What each request generates while rounds are timed."""


class Load(NamedTuple):
    requests: int
    tokens: int
    """In each request's prompt."""

    @classmethod
    def parse(cls, text: str) -> Load:
        match = re.fullmatch(r"(?:([1-9]\d*)x)?([1-9]\d*)(k?)", text.lower(), re.ASCII)
        if not match:
            raise ValueError(f"{text!r} is not a load: write it as 8K, 3000 or 8x16K")
        requests, count, thousands = match.groups()
        return cls(int(requests or 1), int(count) * (1024 if thousands else 1))

    def length(self) -> str:
        return str(self.tokens) if self.tokens % 1024 else f"{self.tokens // 1024}K"

    def name(self) -> str:
        return self.length() if self.requests == 1 else self.round_name()

    def round_name(self) -> str:
        return f"{self.requests}x{self.length()}"

    def kv_tokens(self) -> int:
        """What the cache must hold, with room for the reply, drafts and part-filled pages."""
        return self.requests * (self.tokens + 4 * ROUND_TOKENS)

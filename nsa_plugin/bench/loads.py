"""The loads that bench times, as the operator writes them: "32K", "8x16K" or "8x100K+1K"."""

from __future__ import annotations

import re
from typing import NamedTuple

REPLY_ROOM = 256
"""A request needs this many more tokens, for its reply, its drafts and a part-filled page."""
DEFAULT_LOADS = {
    "--first-token": "8K 32K 128K",
    "--turns": "128K+512 128K+2K",
    "--rounds": "1x8K 1x128K 8x16K 32x8K",
}
_LENGTH = r"([1-9]\d*[km]?)"
_UNITS = {"k": 2**10, "m": 2**20}


class Load(NamedTuple):
    requests: int
    tokens: int
    """This is the length of each request's prompt, or in a turn that of its cached prefix."""
    new: int = 0
    """In a turn, this many tokens follow the cached prefix. Other loads have none."""

    @classmethod
    def parse(cls, text: str) -> Load:
        match = re.fullmatch(rf"(?:([1-9]\d*)x)?{_LENGTH}(?:\+{_LENGTH})?", text.lower(), re.ASCII)
        if not match:
            raise ValueError(
                f"{text!r} is not a load: write it as 3000, 8K, 1M or 8x16K, or a turn as 128K+512"
            )
        requests, tokens, new = match.groups()
        return cls(int(requests or 1), _count(tokens), _count(new or "0"))

    def length(self) -> str:
        return _written(self.tokens) + (f"+{_written(self.new)}" if self.new else "")

    def name(self) -> str:
        return self.length() if self.requests == 1 else self.round_name()

    def round_name(self) -> str:
        return f"{self.requests}x{self.length()}"

    def context(self) -> int:
        """Return the most tokens that one request reaches."""
        return self.tokens + self.new + REPLY_ROOM

    def within(self, context: int) -> Load:
        """Take a length of exactly the model's context to mean the longest that leaves room."""
        shorter = (context - self.new - REPLY_ROOM) // 1024 * 1024
        return self._replace(tokens=shorter) if self.tokens == context and shorter > 0 else self

    def kv_tokens(self) -> int:
        """Return what the cache must hold. A turn's previous run may still be in it."""
        return self.requests * (self.context() + self.new)


def _count(text: str) -> int:
    return int(text.rstrip("km")) * _UNITS.get(text[-1], 1)


def _written(count: int) -> str:
    return str(count) if count % 1024 else f"{count // 1024}K"

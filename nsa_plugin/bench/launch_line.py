"""Take from a launch line's flags what bench sets by itself, and keep the rest for SGLang."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NamedTuple


class LaunchLine(NamedTuple):
    flags: list[str]
    """What every server gets."""
    tp: int | None
    backend: str | None
    notes: list[str]

    @classmethod
    def read(cls, flags: Sequence[str], real: bool) -> LaunchLine:
        """SGLang takes any beginning of a flag's name for the whole, and so does this."""
        parser = argparse.ArgumentParser("nsa-plugin bench", add_help=False, exit_on_error=False)
        parser.add_argument("--tp-size", "--tensor-parallel-size", type=int)
        for name in ("--attention-backend", "--model-path", "--host", "--port"):
            parser.add_argument(name)
        if not real:
            parser.add_argument("--ep-size", "--expert-parallel-size", type=int)
        try:
            given, rest = parser.parse_known_args(flags)
        except argparse.ArgumentError as error:
            raise ValueError(f"SGLang's flags are not understood: {error}") from error
        if given.tp_size is not None and given.tp_size < 1:
            raise ValueError("SGLang's parallel sizes must be at least 1")
        notes = []
        if path := given.model_path:
            notes.append(f"The launch line's model, {path}, is left out: bench serves its MODEL.")
        if given.host or given.port:
            notes.append("The launch line's address is left out: bench's servers are on loopback.")
        if not real and (given.ep_size or 1) > 1:
            notes.append("--ep-size is left out: a lone rank has a slice of every expert.")
        return cls(rest, given.tp_size, given.attention_backend, notes)

"""Take from a pasted launch line what bench sets by itself, and keep the rest for SGLang."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

_COMMAND = re.compile(
    r"((\S*/)?(sglang serve( (?P<model>\S+))?|python[\d.]* -m sglang\.launch_server))?"
)


def without_command(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the model that follows `sglang serve`, if one does, and the line's flags."""
    command = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    if not (match := _COMMAND.fullmatch(" ".join(command))):
        raise ValueError(
            f"{' '.join(command)!r} is neither a flag of SGLang nor its command. Variables go "
            "before nsa-plugin, and each flag is a word of its own"
        )
    return match["model"], list(words[len(command) :])


class LaunchLine(NamedTuple):
    flags: list[str]
    """What every server gets."""
    tp: int | None
    backend: str | None
    notes: list[str]

    @classmethod
    def read(cls, words: Sequence[str], real: bool) -> LaunchLine:
        """SGLang takes any beginning of a flag's name for the whole, and so does this."""
        model, flags = without_command(words)
        parser = argparse.ArgumentParser("nsa-plugin bench", add_help=False, exit_on_error=False)
        parser.add_argument("--tp-size", "--tensor-parallel-size", type=int)
        for name in ("--attention-backend", "--model-path", "--host", "--port"):
            parser.add_argument(name)
        if not real:
            parser.add_argument("--ep-size", "--expert-parallel-size", type=int)
        try:
            given, flags = parser.parse_known_args(flags)
        except argparse.ArgumentError as error:
            raise ValueError(f"SGLang's flags are not understood: {error}") from error
        if given.tp_size is not None and given.tp_size < 1:
            raise ValueError("SGLang's parallel sizes must be at least 1")
        notes = []
        if path := given.model_path or model:
            notes.append(f"The launch line's model, {path}, is left out: bench serves its MODEL.")
        if given.host or given.port:
            notes.append("The launch line's address is left out: bench's servers are on loopback.")
        if not real and (given.ep_size or 1) > 1:
            notes.append("--ep-size is left out: a lone rank has a slice of every expert.")
        return cls(flags, given.tp_size, given.attention_backend, notes)

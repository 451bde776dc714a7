"""Find SGLang's flags and variables in a launch line, as operators paste it. Nothing is run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_COMMAND = r"sglang\s+serve|-m\s+sglang\.launch_server"
_HOLDS_SEVERAL_WORDS = re.compile(rf"(?<![\w.])(?:{_COMMAND})\b|\A--[\w-]+(?:\s+\S|=\S+\s+--)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_WRAPPERS_ASSIGNMENT = re.compile(r"(?:-e|--env=)?([A-Z_][A-Z\d_]*)=(.*)", re.DOTALL)
"""Only capitals count, since docker's other options have values such as `memlock=-1`."""
_WORD = r"""(?:[^\s;&|<>'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(
    rf"(?:#.*|[\d&]?[<>]+&?\s*{_WORD})|(?P<end>[;&|\n])|(?P<word>{_WORD})|(?P<unpaired>\S)"
)
"""A comment or a redirection, the end of a command, a word, or what is left of a broken one."""
_CONTINUATION = re.compile(r"(?<!\S)\\[^\S\n]+(?:#.*)?\n?|\\[^\S\n]*(?:\n|\Z)")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")


class PastedLine(NamedTuple):
    variables: dict[str, str]
    flags: list[str]
    """A model that follows `sglang serve` is among them, as --model-path."""
    notes: list[str]

    @classmethod
    def read(cls, given: Sequence[str]) -> PastedLine:
        """Take the shell's words. One of them may be a whole quoted line, or a script's text."""
        words: list[str] = []
        for word in given:
            if _HOLDS_SEVERAL_WORDS.search(text := word.strip().removeprefix("\ufeff")):
                words += _words_of(text)
            elif not word or text not in ("", "\\"):  # a pasted continuation leaves such traces
                words.append(text)
        variables = {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]] = assignment[2]
            del words[0]
        wrapper, flags = _around_command(words)
        if any(word.startswith("--env-file") for word in wrapper):
            raise ValueError("the line's --env-file is not read. Give its variables with -e")
        variables |= {
            found[1]: found[2] for found in map(_WRAPPERS_ASSIGNMENT.fullmatch, wrapper) if found
        }
        notes = [f"The line sets {', '.join(variables)}."] if variables else []
        if {"docker", "podman"} & set(wrapper):
            notes.append("The line's container is left out: this is for the SGLang installed here.")
        return cls(variables, _server_flags(flags), notes)


def _around_command(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words before SGLang's command, such as `nohup`, and the flags after it."""
    for index in range(len(words) - 1):
        if re.fullmatch(_COMMAND, f"{os.path.basename(words[index])} {words[index + 1]}"):
            flags = words[index + 2 :]
            has_model = words[index + 1] == "serve" and flags and not flags[0].startswith("-")
            return words[:index], ["--model-path", *flags] if has_model else flags
    if words and not words[0].startswith("--"):
        raise ValueError(
            f"{words[0]!r} is neither a flag of SGLang nor its command. A launch line has `sglang "
            "serve` or `-m sglang.launch_server`. Put it in quotes if it has &&, ; or |"
        )
    return [], words


def _server_flags(flags: list[str]) -> list[str]:
    """Leave out the two options that `sglang serve` keeps for itself."""
    return [
        flag
        for previous, flag in zip(["", *flags], flags, strict=False)
        if previous != "--model-type"
        and flag.partition("=")[0] not in ("--model-type", "--dry-run")
    ]


def _words_of(text: str) -> list[str]:
    """Return the variables that the text exports, and then the words of its launch command.

    Any other command before that one is refused, since it might set variables too.
    """
    variables: dict[str, str] = {}
    exported, commands = set(os.environ), _commands(text)
    for command in commands:
        if command[0] == "set" and not re.search(r"\s-\w*a|allexport", " ".join(command)):
            continue
        if command[0] == "export" or all(map(_ASSIGNMENT.fullmatch, command)):
            for word in filter(_ASSIGNMENT.fullmatch, command):
                name, _, value = _expanded(word, variables).partition("=")
                variables[name] = value
            if command[0] == "export":
                exported.update(word.partition("=")[0] for word in command[1:])
            continue
        launch = [f"{name}={value}" for name, value in variables.items() if name in exported]
        for word in command:
            value = _expanded(word, variables)
            if _HOLDS_SEVERAL_WORDS.search(value) and not word.startswith("$"):  # after `bash -c`
                launch += _words_of(value)
            else:
                launch += value.split() if word.startswith("$") else [value]
        if not (command[0].startswith("--") or _HOLDS_SEVERAL_WORDS.search(" ".join(launch))):
            raise ValueError(
                f"the line has the command {command[0]!r}, which is not run here. Paste only its "
                "variables and the command that starts SGLang"
            )
        if stray := next((later[0] for later in commands if later[0].startswith("--")), None):
            raise ValueError(
                f"the line ends before {stray}. Put a backslash at the end of each row"
            )
        return launch
    raise ValueError("the line has no command that starts SGLang")


def _commands(text: str) -> Iterator[list[str]]:
    """Yield each command's words, with their quotes."""
    words: list[str] = []
    for token in _TOKEN.finditer(_CONTINUATION.sub(" ", text) + "\n"):
        if token["unpaired"]:
            raise ValueError(f"the line has a {token['unpaired']} that nothing closes or follows")
        if token["word"]:
            words.append(token["word"])
        elif token["end"] and words:
            yield words
            words = []


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    """Return the word without its quotes, and with values for $NAME and ${NAME:-DEFAULT}."""

    def value(reference: re.Match[str]) -> str:
        name, default = reference[1] or reference[2], reference[3]
        found = variables.get(name, os.environ.get(name))
        if found is None and default is None:
            raise ValueError(f"the line uses ${name}, which is not set. Write its value instead")
        return found or default or ""

    (text,) = shlex.split(word)
    if re.match(r"([\w-]+=)?'", word):
        return text
    if re.search(r"\$[({@*]|`", _REFERENCE.sub("", text)):
        raise ValueError(f"only a shell can work out the line's {word}. Write its value instead")
    return _REFERENCE.sub(value, text)

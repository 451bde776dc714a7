"""Read a pasted launch line with SGLang's own parser, and point it at files on this machine."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from sglang.srt.server_args import ServerArgs

from nsa_plugin.bench.launch_line import without_command
from nsa_plugin.explain.configs import config_directory, local_directory
from nsa_plugin.serving.flags import NAME


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"SGLang does not understand the line: {message}")


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that the line sets before its command, and its other words."""
    leading = list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words))
    return dict(word.split("=", 1) for word in leading), list(words[len(leading) :])


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The result's `model_path` is empty if the line names no model."""
    model, flags = without_command(words)
    parser = _Parser("sglang serve", add_help=False)
    ServerArgs.add_cli_args(parser)
    if "--config" in flags:
        flags = _with_yaml_file(parser, flags)
    return parser.parse_args([f"--model-path={model or ''}", *flags])


def make_local(given: argparse.Namespace, model: str, scratch: Path, notes: list[str]) -> None:
    """Have the flags select the plugin, and name nothing that SGLang would fetch."""
    own_name, draft = given.model_path, given.speculative_draft_model_path
    given.model_path, given.tokenizer_path = str(config_directory(model, scratch, notes)), None
    if draft and draft == own_name:
        given.speculative_draft_model_path = given.model_path
    elif draft and (directory := local_directory(draft)):
        given.speculative_draft_model_path = str(directory)
    elif draft:
        notes.append(f"The draft model {draft} is not on this machine, so drafts are left out.")
        defaults = parse([])
        for flag in filter(re.compile("speculative_").match, vars(defaults)):
            setattr(given, flag, getattr(defaults, flag))
    if given.attention_backend != NAME:
        place = f", in place of {given.attention_backend}" if given.attention_backend else ""
        notes.append(f"This is for the line with --attention-backend {NAME} added{place}.")
        given.attention_backend = NAME


def _with_yaml_file(parser: argparse.ArgumentParser, flags: list[str]) -> list[str]:
    try:
        from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger
    except ImportError:  # older releases keep it here
        from sglang.srt.server_args_config_parser import ConfigArgumentMerger
    try:
        return ConfigArgumentMerger(parser).merge_config_with_args(flags)
    except Exception as error:  # YAML's errors have no base class of Python's own
        raise ValueError(f"SGLang cannot read the file of --config: {error}") from error

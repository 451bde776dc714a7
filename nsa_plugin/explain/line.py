"""Read a launch line's flags with SGLang's own parser, and point it at files on this machine."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from sglang.srt.server_args import ServerArgs

from nsa_plugin.explain.configs import config_directory, local_directory
from nsa_plugin.serving.flags import NAME

_NO_VALUE = re.compile(r"expected (at least )?one argument$|value: '(\$.*)?'$")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ". Is its value a variable that is not set?" if _NO_VALUE.search(message) else ""
        raise ValueError(f"SGLang does not understand the line: {message}{hint}")


def parse(flags: Sequence[str]) -> argparse.Namespace:
    """The result's `model_path` is empty if the line names no model."""
    parser = _Parser("sglang serve", add_help=False)
    ServerArgs.add_cli_args(parser)
    if "--config" in flags:
        flags = _with_yaml_file(parser, list(flags))
    return parser.parse_args(["--model-path=", *flags])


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

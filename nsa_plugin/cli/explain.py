"""`nsa-plugin explain`: what the plugin does for a launch line, without weights or a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json as json_format
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from nsa_plugin.cli.pasted_line import PastedLine

_OFFLINE = {"HF_HUB_OFFLINE": "1", "SGLANG_USE_MODELSCOPE": "0"}


def run(model: str | None, gpu: str | None, json: bool, sglang_flags: Sequence[str]) -> int:
    if not (model or sglang_flags):
        raise ValueError("give a launch line after --, as in: -- --model-path MODEL --tp 8")
    PastedLine.read(sglang_flags)  # a bad line need not wait for SGLang's import
    if importlib.util.find_spec("sglang") is None:
        raise ValueError(
            "this Python has no SGLang, whose code resolves the line. Run the command where "
            "SGLang is installed. It needs no GPU there"
        )
    with offline_and_quiet():
        from nsa_plugin.explain.explanation import explain
        from nsa_plugin.explain.text import render

        try:
            found = explain(sglang_flags, model, gpu)
        except RuntimeError as error:
            raise ValueError(f"SGLang cannot use the plugin: {error}") from error
    print(json_format.dumps(dataclasses.asdict(found), indent=2) if json else render(found))
    if found.refusal:
        return 1
    return 0 if found.features.fast else 3


@contextlib.contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Enter this before SGLang is imported. It logs much about a server that never starts."""
    os.environ.update(_OFFLINE)
    for name in ("sglang", "transformers", "torchao"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        yield

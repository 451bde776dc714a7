"""The `nsa-plugin` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nsa-plugin", description="Fused, verifiable sparse attention kernels for SGLang."
    )
    parser.add_argument("--version", action="version", version=version("nsa-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    command("demo", "Serve a tiny model with the verifier on; without a GPU, replay a trace.")

    tiny = command("tiny-model", "Write a small random checkpoint that SGLang can serve.")
    tiny.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    tiny.add_argument("--arch", choices=("v32", "glm", "v4"), default="v32", help="default: v32")
    tiny.add_argument("--seed", type=int, default=0)

    check = command("check", "Run every kernel against its reference on this machine.")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument("--op", action="append", default=[], help="check only this op; repeatable")
    check.add_argument(
        "--candidate",
        action="append",
        default=[],
        metavar="OP=module:function",
        help="judge your own kernel for OP instead; repeatable",
    )

    replay = command("replay", "Reproduce a verifier's failure dump, without a GPU.")
    replay.add_argument("file", type=Path, metavar="FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a failed check, and 2 for bad input or a broken set-up."""
    arguments = vars(_parser().parse_args(argv))
    name = arguments.pop("command")
    if name == "replay" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        return import_module(f"{__name__}.{name.replace('-', '_')}").run(**arguments)
    except (ValueError, OSError) as error:
        print(f"nsa-plugin {name}: {error}", file=sys.stderr)
        return 2

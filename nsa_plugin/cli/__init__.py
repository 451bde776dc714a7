"""The `nsa-plugin` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version

from nsa_plugin.bench.families.family import COLUMNS
from nsa_plugin.bench.loads import DEFAULT_LOADS
from nsa_plugin.bench.models import BUILT_IN, known_name
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.settings import expanded

_TP = ("--tp", "--tp-size", "--tensor-parallel-size")


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    bench.epilog = "Flags after --, or a whole launch line, go to SGLang for every server alike."
    bench.add_argument(
        "model", metavar="MODEL", help=f"{', '.join(BUILT_IN)}, a model directory or config.json"
    )
    bench.add_argument(
        "--real",
        action="store_true",
        help="serve every rank, with the directory's weights if it has any, and compare "
        "log-probabilities with stock's",
    )
    bench.add_argument(
        "--prompts",
        type=expanded,
        metavar="FILE",
        help="with --real: cut prompts from this text, JSON chat log or file of token IDs",
    )
    bench.add_argument(
        *_TP, type=_count, help="ranks that share it; default: the launch line's, or 8"
    )
    bench.add_argument("--layers", type=_count, metavar="N", help="default: as many as fit")
    for flag, what, unless in (
        ("--first-token", "prompt lengths", "--turns"),
        ("--turns", "[requests x] cached prefix + new tokens", "another kind of load"),
        ("--rounds", "requests x prompt length", "--turns"),
    ):
        text = f"{what}; default, unless {unless} is given: {DEFAULT_LOADS[flag]}"
        bench.add_argument(flag, nargs="*", metavar="LOAD", help=text)
    bench.add_argument(
        "--real-prefills",
        action="store_true",
        help="prefill every cached prefix, as --real does, and not just one chunk",
    )
    bench.add_argument("--runs", type=_count, default=3, metavar="N", help="a load; default: 3")
    bench.add_argument(
        "--min-seconds",
        type=partial(_count, least=0),
        default=0,
        metavar="N",
        help="give a short load more runs, until they have taken this long",
    )
    bench.add_argument(
        "--draft-steps",
        type=partial(_count, least=0),
        metavar="N",
        help="EAGLE's steps or DSPARK's block size, 0 for plain decoding; "
        "default: 3, 5 for glm-5.3 and its Flash, and the model's own block size; "
        "with --real, only the drafts of your own flags",
    )
    bench.add_argument(
        "--columns",
        nargs="+",
        choices=COLUMNS,
        help="the servers: fast is the flag alone, and plugin adds NSA_PLUGIN_FAST=0; "
        "default: stock fast",
    )
    bench.add_argument(
        "--gpu-time",
        action=argparse.BooleanOptionalAction,
        help="profile each load too, for the time that the GPU worked; default: with turns, and "
        "for DeepSeek-V4 and V4.1",
    )
    bench.add_argument("--kernels", action="store_true", help="list one layer's kernels by time")
    bench.add_argument("--json", action="store_true", help="print the report as JSON")
    bench.add_argument(
        "--stock-flags",
        default="",
        metavar="FLAGS",
        help="for the stock server alone, as in --stock-flags='--dsa-prefill-backend fa3'",
    )
    bench.add_argument(
        "--output",
        type=expanded,
        metavar="FILE",
        help="keep the JSON here, updated after each figure",
    )
    bench.add_argument("--logs", type=expanded, metavar="DIR", help="keep the servers' logs here")
    bench.add_argument(
        "--preload",
        action="store_true",
        help="save time: let every server import SGLang while the first one starts",
    )
    bench.add_argument(
        "--alternate",
        action="store_true",
        help="for a host whose speed drifts: keep all servers on the GPU, and time them in turn",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nsa-plugin", description="Fused, verifiable sparse attention kernels for SGLang."
    )
    parser.add_argument("--version", action="version", version=version("nsa-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    command("demo", "Serve a tiny model with the verifier on; without a GPU, replay a trace.")

    _add_bench_arguments(
        command("bench", "Time stock and the plugin on one rank of a real-size model, or on all.")
    )

    tiny = command("tiny-model", "Write a small random checkpoint that SGLang can serve.")
    tiny.add_argument("directory", type=expanded, metavar="DIR", help="a new or empty directory")
    tiny.add_argument(
        "--arch",
        type=partial(known_name, names=CONFIGS),
        choices=tuple(CONFIGS),
        default="v32",
        help="default: v32",
    )
    tiny.add_argument("--heads", type=_count, help="of attention; default: 64")
    tiny.add_argument("--fp8", action="store_true", help="quantise the weights by blocks")
    tiny.add_argument(*_TP, type=_count, default=1, help="ranks that will share it; default: 1")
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
    replay.add_argument("file", type=expanded, metavar="FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a failed check, and 2 for bad input or a broken set-up."""
    words, sglang_flags = list(sys.argv[1:] if argv is None else argv), []
    if words[:1] == ["bench"] and "--" in words:
        words, sglang_flags = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = vars(_parser().parse_args(words))
    name = arguments.pop("command")
    if name == "bench":
        arguments["sglang_flags"] = sglang_flags
    if name == "replay" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        return import_module(f"{__name__}.{name.replace('-', '_')}").run(**arguments)
    except (ValueError, OSError) as error:
        print(f"nsa-plugin {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"nsa-plugin {name}: interrupted", file=sys.stderr)
        return 130

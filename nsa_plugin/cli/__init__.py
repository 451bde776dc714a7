"""The `nsa-plugin` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

from nsa_plugin.explain.cards import CARDS, DEFAULT_CARD, card_in
from nsa_plugin.settings import API_KEY, expanded

_TP = ("--tp", "--tp-size", "--tensor-parallel-size")
_TAKE_A_LAUNCH_LINE = ("bench", "explain")
_MOST_SECONDS = 3600


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 and up to {_MOST_SECONDS}")


def _add_explain_arguments(explain: argparse.ArgumentParser) -> None:
    explain.usage = "%(prog)s [-h] [--model MODEL] [--gpu GPU] [--json] -- LAUNCH LINE"
    explain.epilog = (
        "After --, give SGLang's flags or paste a whole launch line. The exit status is 0 if the "
        "fast path would be on, 3 if it would be off, 1 if the server would not start, and 2 for "
        "bad input."
    )
    explain.add_argument(
        "--model",
        help="a model directory, a config.json or one of bench's built-in models, to stand for "
        "the line's own model",
    )
    explain.add_argument(
        "--gpu",
        type=card_in,
        choices=tuple(CARDS),
        help=f"the card to assume; default: this machine's, or without one {DEFAULT_CARD}",
    )
    explain.add_argument("--json", action="store_true", help="print the answer as JSON")


def _add_status_arguments(status: argparse.ArgumentParser) -> None:
    status.epilog = (
        "The exit status is 0 if the fast path is on and the verifier has found nothing, 1 if it "
        "has found something, 2 if the server could not be asked, and 3 if the fast path is off or "
        "the plugin is missing."
    )
    status.add_argument("url", metavar="URL", help="such as localhost:30000 or https://host/v1")
    status.add_argument(
        "--api-key", metavar="KEY", help=f"the server's --api-key; default: ${API_KEY}"
    )
    status.add_argument(
        "--timeout",
        type=_seconds,
        default=10,
        metavar="SECONDS",
        help="the longest time for the whole request; default: 10",
    )
    status.add_argument("--json", action="store_true", help="print the answer as JSON")


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    from nsa_plugin.bench.families.family import COLUMNS
    from nsa_plugin.bench.loads import DEFAULT_LOADS
    from nsa_plugin.bench.models import BUILT_IN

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
        *_TP, type=_count, help="ranks that share it; default: the launch line's, or the cookbook's"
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
    bench.add_argument(
        "--runs", type=_count, default=3, metavar="N", help="of each load; default: 3"
    )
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


def _add_tiny_model_arguments(tiny: argparse.ArgumentParser) -> None:
    from nsa_plugin.bench.models import known_name
    from nsa_plugin.local_server.tiny_architectures import CONFIGS

    tiny.add_argument("directory", type=expanded, metavar="DIR", help="a new or empty directory")
    tiny.add_argument(
        "--arch",
        type=partial(known_name, names=CONFIGS),
        choices=tuple(CONFIGS),
        default="v32",
        help="default: v32",
    )
    tiny.add_argument("--heads", type=_count, help="of attention; default: 64 for most models")
    tiny.add_argument("--fp8", action="store_true", help="quantise the weights by blocks")
    tiny.add_argument(*_TP, type=_count, default=1, help="ranks that will share it; default: 1")
    tiny.add_argument("--seed", type=int, default=0)


def _parser(chosen: str | None = None) -> argparse.ArgumentParser:
    """Listing the models imports torch. So unless `chosen` is None, only that command does it."""
    parser = argparse.ArgumentParser(
        prog="nsa-plugin",
        description="Faster sparse attention for SGLang: plan, measure and check it.",
    )
    parser.add_argument("--version", action="version", version=version("nsa-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    command("demo", "Serve a tiny model with the verifier on; without a GPU, replay a trace.")

    _add_explain_arguments(
        command("explain", "Say what the plugin does for a launch line, without weights or a GPU.")
    )
    _add_status_arguments(
        command("status", "Say whether a server runs the plugin, and what its verifier has found.")
    )

    bench = command(
        "bench", "Time a model with and without the plugin, on one GPU and without weights."
    )
    tiny = command("tiny-model", "Write a small random checkpoint that SGLang can serve.")
    if chosen in (None, "bench"):
        _add_bench_arguments(bench)
    if chosen in (None, "tiny-model"):
        _add_tiny_model_arguments(tiny)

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


def _arguments(chosen: str, words: Sequence[str]) -> dict[str, Any]:
    parser = _parser(chosen)
    known, unknown = parser.parse_known_args(words)
    if unknown:
        hint = ". SGLang's command and flags go after a lone --"
        parser.error(
            f"unrecognized arguments: {shlex.join(unknown)}"
            + (hint if chosen in _TAKE_A_LAUNCH_LINE else "")
        )
    return vars(known)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a failed check, and 2 for bad input or a broken set-up.

    `explain` and `status` return 3 where the fast path is off.
    """
    words, sglang_flags = list(sys.argv[1:] if argv is None else argv), []
    chosen = words[0] if words else ""
    if chosen in _TAKE_A_LAUNCH_LINE and "--" in words:
        words, sglang_flags = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = _arguments(chosen, words)
    name = arguments.pop("command")
    if name in _TAKE_A_LAUNCH_LINE:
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

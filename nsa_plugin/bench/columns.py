"""Measure the columns, and keep what is finished whatever happens next."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nsa_plugin.bench import measure
from nsa_plugin.bench.agreement import Scores
from nsa_plugin.bench.plan import Plan
from nsa_plugin.local_server.server import Server

Report = dict[str, Any]
UNFINISHED = "the run ended before this column was finished"
_DRIVER_SECONDS = 2
"""This is a margin for the driver to take back the memory of a process that has ended."""


def say(speaker: str, text: str) -> None:
    print(f"{speaker}: {text}", file=sys.stderr, flush=True)


def measure_in_turn(
    report: Report,
    columns: Sequence[str],
    plan: Plan,
    save: Callable[[], None],
    logs: Path | None = None,
    preload: bool = False,
    alternate: bool = False,
) -> None:
    """Fill in the report's "results" and "failures", and call `save` after every change.

    A column is among the failures until it is finished, and among the results from its first
    figure on. With `preload` all servers start at once, and each waits for its turn on the GPU.
    With `alternate` they all stay there, so that a host whose speed drifts slows them alike.
    """
    report["failures"] = dict.fromkeys(columns, UNFINISHED)
    save()
    stock_scores: dict[str, Scores] = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nsa-plugin-bench-")))
        (scratch / "config.json").write_text(json.dumps(plan.rank))
        logs = logs or scratch
        gates = {column: scratch / f"{column}.gate" for column in columns if preload or alternate}
        waiting = {
            column: stack.enter_context(measure.start(column, plan, scratch, logs, gate))
            for column, gate in gates.items()
        }
        if alternate:
            _measure(report, plan, waiting, gates, save, stock_scores)
            return
        for column in columns:
            with waiting.get(column) or measure.start(column, plan, scratch, logs) as server:
                _measure(report, plan, {column: server}, gates, save, stock_scores)
            if preload and column != columns[-1]:
                _wait_for_the_memory_of(server)


def _wait_for_the_memory_of(killed: Server) -> None:
    """Workers outlive their server by seconds, and the next one sizes its cache by what is free."""
    deadline = time.monotonic() + 60
    while _has_threads(killed.process.pid):
        if time.monotonic() > deadline:
            raise ChildProcessError("a server's workers have not ended a minute after their kill")
        time.sleep(0.1)
    time.sleep(_DRIVER_SECONDS)


def _has_threads(process_group: int) -> bool:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it ended meanwhile
            if os.getpgid(int(pid)) == process_group:
                for thread in Path("/proc", pid, "task").iterdir():
                    if "\nState:\tZ" not in (thread / "status").read_text():
                        return True
    return False


def _measure(
    report: Report,
    plan: Plan,
    servers: Mapping[str, Server],
    gates: Mapping[str, Path],
    save: Callable[[], None],
    stock_scores: dict[str, Scores],
) -> None:
    """These servers are measured together, and fail together."""

    def connect(column: str) -> measure.Column:
        result, began = measure.empty_result(), time.monotonic()

        def publish(news: str) -> None:
            if result["first_token_ms"] or result["round_ms"]:
                report["results"][column] = result
                save()
            say(column, f"{news} (after {time.monotonic() - began:.0f} s)")

        say(column, "starting SGLang. A first start compiles its kernels for some minutes")
        if column in gates:
            gates[column].touch()
        return measure.connect(column, plan, servers[column], result, publish)

    try:
        measure.fill_in(list(map(connect, servers)), plan, stock_scores)
    except Exception as error:  # the next column may still work
        is_expected = isinstance(error, OSError | ValueError)
        report["failures"] |= dict.fromkeys(servers, str(error) if is_expected else repr(error))
        say(" and ".join(servers), f"failed: {error if is_expected else traceback.format_exc()}")
    else:
        for column in servers:
            del report["failures"][column]
    save()

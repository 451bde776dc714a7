"""Measure the columns, and keep what is finished whatever happens next."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nsa_plugin.bench import measure
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.model_files import write_model
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.report import FAILURE_SEPARATOR, Report, disagreements
from nsa_plugin.bench.result import Result, empty_result, has_figures
from nsa_plugin.bench.steps import steps_of
from nsa_plugin.local_server.server import Server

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

    A column is among the failures until all of its steps have worked, and among the results from
    its first figure on.

    With `preload` all servers start at once, and each waits for its turn on the GPU.
    With `alternate` they all stay there, so that a host whose speed drifts slows them alike.
    """
    report["failures"] = dict.fromkeys(columns, UNFINISHED)
    save()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nsa-plugin-bench-")))
        if not plan.checkpoint:
            write_model(plan.rank, scratch)
        run = _Run(report, plan, save, stack, scratch, logs or scratch)
        if preload or alternate:
            run.start_behind_gates(columns)
        for group in [columns] if alternate else [[column] for column in columns]:
            run.measure_together(group)


class _Run:
    def __init__(
        self,
        report: Report,
        plan: Plan,
        save: Callable[[], None],
        stack: contextlib.ExitStack,
        scratch: Path,
        logs: Path,
    ) -> None:
        self._report, self._plan, self._save = report, plan, save
        self._stack, self._scratch, self._logs = stack, scratch, logs
        self._steps = steps_of(plan)
        self._servers: dict[str, Server] = {}
        self._stopped: list[Server] = []

    def start_behind_gates(self, columns: Sequence[str]) -> None:
        for column in columns:
            self._start(column, self._gate(column))

    def _gate(self, column: str) -> Path:
        return self._scratch / f"{column}.gate"

    def _start(self, column: str, gate: Path | None = None) -> None:
        server = measure.start(column, self._plan, self._scratch, self._logs, gate)
        self._servers[column] = self._stack.enter_context(server)

    def _stop(self, group: Sequence[str]) -> None:
        for server in filter(None, (self._servers.pop(column, None) for column in group)):
            server.__exit__()
            self._stopped.append(server)

    def measure_together(self, group: Sequence[str]) -> None:
        """Take these columns through every step together. They also fail together."""
        results = {column: empty_result() for column in group}
        causes: list[str] = []
        try:
            self._take_steps(results, causes)
        except Exception as error:  # the next column may still work
            self._fail(group, causes, _cause_of(error))
        if not causes:
            for column in group:
                del self._report["failures"][column]
            self._save()
        self._stop(group)

    def _take_steps(self, results: Mapping[str, Result], causes: list[str]) -> None:
        """Go on after a step that fails. If it killed a server, start the servers again.

        A load that has failed gets no further steps. If new servers die in their first step too,
        the fault is not one load's, and the columns end.
        """
        group, failed_loads = list(results), set()
        columns: list[measure.Column] | None = self._connect(results)
        is_on_probation = False
        for step in self._steps:
            if step.load in failed_loads:
                continue
            columns = columns or self._connect(results)
            try:
                _check_room(self._plan, step.load, columns)
                step.run(columns)
            except Exception as error:
                failed_loads.add(step.load)
                self._fail(group, causes, f"{step.title}: {_cause_of(error)}")
                if not all(self._servers[column].is_alive() for column in group):
                    if is_on_probation:
                        self._fail(group, causes, "a second server died, so the rest was not tried")
                        return
                    self._stop(group)
                    self._keep_logs_of_crash(group, len(causes))
                    columns, is_on_probation = None, True
            else:
                is_on_probation = False

    def _keep_logs_of_crash(self, group: Sequence[str], number: int) -> None:
        for column in group:
            (self._logs / f"{column}.log").replace(self._logs / f"{column}.crash-{number}.log")

    def _connect(self, results: Mapping[str, Result]) -> list[measure.Column]:
        while self._stopped:
            _wait_for_the_memory_of(self._stopped.pop())
        return [self._connect_one(column, result) for column, result in results.items()]

    def _connect_one(self, column: str, result: Result) -> measure.Column:
        began = time.monotonic()

        def publish(news: str) -> None:
            if has_figures(result):
                self._report["results"][column] = result
                self._report["disagreements"] = disagreements(self._report["results"])
                self._save()
            say(column, f"{news} (after {time.monotonic() - began:.0f} s)")

        say(column, "starting SGLang. A first start compiles its kernels for some minutes")
        self._gate(column).touch()
        if column not in self._servers:
            self._start(column)
        server = self._servers[column]
        return measure.connect(column, self._plan, server, self._scratch, result, publish)

    def _fail(self, group: Sequence[str], causes: list[str], cause: str) -> None:
        causes.append(cause)
        self._report["failures"] |= dict.fromkeys(group, FAILURE_SEPARATOR.join(causes))
        self._save()
        say(" and ".join(group), f"failed: {cause}")


def _cause_of(error: Exception) -> str:
    is_expected = isinstance(error, OSError | ValueError)
    return str(error) if is_expected else f"{error!r}\n{traceback.format_exc()}"


def _check_room(plan: Plan, load: Load, columns: Sequence[measure.Column]) -> None:
    for column in columns:
        capacity = column.client.server.state()["memory_usage"]["token_capacity"]
        if capacity < plan.kv_tokens_of(load):
            raise ValueError(
                f"the KV cache holds {capacity:,} tokens, and this load needs "
                f"{plan.kv_tokens_of(load):,}: use fewer --layers or a smaller load"
            )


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

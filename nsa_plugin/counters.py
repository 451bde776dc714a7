"""One worker's counts and gauges. With SGLang's `--enable-metrics`, they also go to /metrics."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

Row = tuple[str, ...]
"""A value for each of a tally's labels."""


class Event:
    """Counts several rows at once. A graph keeps its own, so that a replay costs one addition."""

    def __init__(self) -> None:
        self.times = 0
        self.series: list[Any] = []

    def add(self) -> None:
        self.times += 1
        for series in self.series:
            series.inc()


class Tally:
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = name, meaning, labels
        self.after_add: Callable[[], None] | None = None
        """It is called after each `add`, which suits only what is rare."""
        self._events: dict[tuple[Row, ...], Event] = {}
        self._metric: Any = None
        self._worker: Row = ()

    @property
    def counts(self) -> collections.Counter[Row]:
        counts: collections.Counter[Row] = collections.Counter()
        for rows, event in self._events.items():
            counts += collections.Counter(dict.fromkeys(rows, event.times))
        return counts

    def add(self, *values: str) -> None:
        """`values` are those of the labels."""
        self.event(values).add()
        if self.after_add:
            self.after_add()

    def event(self, *rows: Row) -> Event:
        if rows not in self._events:
            self._events[rows] = Event()
            self._connect(rows)
        return self._events[rows]

    def export(self, worker: Mapping[str, str]) -> None:
        """Count in Prometheus too. Its client must not be imported before SGLang has set it up."""
        from prometheus_client import Counter

        self._metric = Counter(f"nsa_plugin:{self.name}", self.meaning, [*worker, *self.labels])
        self._worker = tuple(worker.values())
        if not self.labels:
            self.event(())  # shown as 0, so that an alert sees the first rise
        for rows in self._events:
            self._connect(rows)

    def _connect(self, rows: tuple[Row, ...]) -> None:
        if self._metric is not None:
            self._events[rows].series = [self._metric.labels(*self._worker, *row) for row in rows]


class Gauge:
    """Only Prometheus reads it, so setting it does nothing unless it was exported."""

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = name, meaning, labels
        self._metric: Any = None
        self._worker: Row = ()

    def set(self, value: int, *labels: str) -> None:
        if self._metric is not None:
            self._metric.labels(*self._worker, *labels).set(value)

    def export(self, worker: Mapping[str, str]) -> None:
        """SGLang's workers are processes, and by default each one's ID would become a label."""
        import prometheus_client

        name, labels = f"nsa_plugin:{self.name}", [*worker, *self.labels]
        self._metric = prometheus_client.Gauge(name, self.meaning, labels, multiprocess_mode="max")
        self._worker = tuple(worker.values())


REPLAYS = Tally("replays", "CUDA graph replays, while the verifier is on.")
CHECKS = Tally("checks", "Replays, and kernel calls outside graphs, that were checked.")
MISMATCHES = Tally("mismatches", "Checks that failed.")
BROKEN_CHECKS = Tally("broken_checks", "Checks that raised an error, and so have no verdict.")
BATCHES = Tally("batches", "Batches, by each stage of their work and its kernel.", "part", "kernel")
TALLIES = (REPLAYS, CHECKS, MISMATCHES, BROKEN_CHECKS, BATCHES)

INFO = Gauge("info", "Always 1. Its labels give the versions.", "version", "sglang")
SELECTED = Gauge("selected", "1 if the plugin is the attention backend, 0 if it only audits.")
FAST_PATH = Gauge("fast_path", "1 if the fast path is on.")
FEATURE_ACTIVE = Gauge("feature_active", "1 if the feature runs, 0 if SGLang keeps it.", "feature")
VERIFIER_INTERVAL = Gauge("verifier_interval", "N if one replay in N is checked, 0 if none is.")
VERIFIER_FINDINGS = Gauge("verifier_findings", "Checks that failed or raised an error.")
GAUGES = (INFO, SELECTED, FAST_PATH, FEATURE_ACTIVE, VERIFIER_INTERVAL, VERIFIER_FINDINGS)


def export(worker: Mapping[str, str]) -> None:
    """`worker` has the labels that tell this worker's series from those of the others."""
    for tally in TALLIES:
        tally.export(worker)
    for gauge in GAUGES:
        gauge.export(worker)

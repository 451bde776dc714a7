"""What one worker counts. With SGLang's `--enable-metrics`, the counts also go to /metrics."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Tally:
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = name, meaning, labels
        self.counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        self._series: Callable[..., Any] | None = None

    def add(self, *values: str) -> None:
        """`values` are those of the labels."""
        self.add_each((values,))

    def add_each(self, rows: Iterable[tuple[str, ...]]) -> None:
        for values in rows:
            self.counts[values] += 1
            if self._series:
                self._series(*values).inc()

    def export(self, worker: Mapping[str, str]) -> None:
        """Count in Prometheus too. Its client must not be imported before SGLang has set it up."""
        from prometheus_client import Counter

        metric = Counter(f"nsa_plugin:{self.name}", self.meaning, [*worker, *self.labels])
        self._series = functools.cache(functools.partial(metric.labels, *worker.values()))
        if not self.labels:
            self._series()  # shown as 0, so that an alert sees the first rise


REPLAYS = Tally("replays", "CUDA graph replays, while the verifier is on.")
CHECKS = Tally("checks", "Replays, and kernel calls outside graphs, that were checked.")
MISMATCHES = Tally("mismatches", "Checks that failed.")
BATCHES = Tally("batches", "Batches, by each part of their work and who did it.", "part", "kernel")
TALLIES = (REPLAYS, CHECKS, MISMATCHES, BATCHES)

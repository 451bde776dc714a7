"""What one worker counts. With SGLang's `--enable-metrics`, the counts also go to /metrics."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any


class Tally:
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = name, meaning, labels
        self.counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        self._metric: Any = None
        self._worker: tuple[str, ...] = ()

    def add(self, *values: str) -> None:
        """`values` are those of the labels."""
        self.counts[values] += 1
        if self._metric:
            self._metric.labels(*self._worker, *values).inc()

    def export(self, worker: Mapping[str, str]) -> None:
        """Count in Prometheus too. Its client must not be imported before SGLang has set it up."""
        from prometheus_client import Counter

        self._metric = Counter(f"nsa_plugin:{self.name}", self.meaning, [*worker, *self.labels])
        self._worker = tuple(worker.values())
        if not self.labels:
            self._metric.labels(*self._worker)  # shown as 0, so that an alert sees the first rise


REPLAYS = Tally("replays", "CUDA graph replays, while the verifier is on.")
CHECKS = Tally("checks", "Replays, and kernel calls outside graphs, that were checked.")
MISMATCHES = Tally("mismatches", "Checks that failed.")
BATCHES = Tally("batches", "Batches, by each part of their work and who did it.", "part", "kernel")
TALLIES = (REPLAYS, CHECKS, MISMATCHES, BATCHES)

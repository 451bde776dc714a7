"""What the GPU did for each batch, from SGLang's own profiler."""

from __future__ import annotations

import gzip
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from nsa_plugin.bench.client import Client, Prompts
from nsa_plugin.bench.handshake import MARKER_KERNEL, TRACED, Batch
from nsa_plugin.bench.timing import full_rounds

Event = dict[str, Any]


class KernelTime(TypedDict):
    """A kernel's share of one layer: its total over the model, divided by the layers."""

    kernel: str
    microseconds: float
    launches: float


class TracedBatch(NamedTuple):
    batch: Batch
    events: list[Event]
    """These are the kernels and copies that it launched."""


class Trace(NamedTuple):
    batches: list[TracedBatch]
    replies: list[dict[str, Any]]

    def prefill(self) -> list[Event]:
        return [event for batch, events in self.batches if batch["is_prefill"] for event in events]

    def rounds(self) -> list[list[Event]]:
        """Return the events of each round in which all requests decoded."""
        wanted = full_rounds([each.batch for each in self.batches])
        if not wanted:
            raise ChildProcessError("the trace has no decode round")
        return [events for batch, events in self.batches if batch in wanted]


def record(client: Client, prompts: Prompts, new_tokens: int) -> Trace:
    """Return what ran on the GPU while the server answered."""
    request_id = client.new_id(TRACED)
    with tempfile.TemporaryDirectory(prefix="nsa-plugin-trace-") as folder:
        client.server.request("/start_profile", {"output_dir": folder, "activities": ["GPU"]})
        try:
            replies = client.generate(prompts, new_tokens, request_id)
        finally:
            client.server.request("/stop_profile", {})
        path = min(Path(folder).glob("*.gz"))  # each rank writes one, and this is the first's
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")]
    return Trace(by_batch(work, client.batches(request_id)), replies)


def by_batch(events: Sequence[Event], batches: Sequence[Batch]) -> list[TracedBatch]:
    """Give each batch the events that the host launched between its two markers.

    The GPU may run them much later, and on other streams, so this goes by the order of launches.
    """
    ordered = sorted(events, key=_launch)
    markers = [index for index, event in enumerate(ordered) if MARKER_KERNEL in event["name"]]
    if len(markers) != 2 * len(batches):
        raise ChildProcessError(
            f"the profiler saw {len(markers)} of the {2 * len(batches)} markers around the "
            "batches, so its trace cannot be divided: pass --no-gpu-time"
        )
    return [
        TracedBatch(batch, ordered[before + 1 : after])
        for batch, before, after in zip(batches, markers[::2], markers[1::2], strict=True)
    ]


def _launch(event: Event) -> int:
    """Launches are numbered in the host's order. All kernels of a graph are one launch."""
    return event["args"]["correlation"]


def largest_graph(events: Sequence[Event]) -> list[Event]:
    """In a round, the target's graph is the launch that has the most kernels."""
    by_launch = defaultdict(list)
    for event in events:
        by_launch[_launch(event)].append(event)
    graph = max(by_launch.values(), key=len)
    if len(graph) == 1:
        raise ChildProcessError("the round replayed no graph: leave the decode graphs on")
    return graph


def busy_ms(events: Sequence[Event]) -> float:
    """Return how long any kernel or copy was running, without the waits for the host."""
    busy, covered = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event["ts"]):
        # Kernels overlap, on other streams or by programmatic dependent launch.
        start, end = max(event["ts"], covered), event["ts"] + event["dur"]
        busy += max(0, end - start)
        covered = max(covered, end)
    return busy / 1000


def span_ms(events: Sequence[Event]) -> float:
    """Return the time from the start of the first kernel or copy to the end of the last."""
    return (max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)) / 1000


def by_time(events: Sequence[Event], layers: int) -> list[KernelTime]:
    durations = defaultdict(list)
    for event in events:
        durations[event["name"]].append(event["dur"])
    ranked = sorted(durations, key=lambda name: -sum(durations[name]))
    return [
        KernelTime(
            kernel=name,
            microseconds=round(sum(durations[name]) / layers, 2),
            launches=round(len(durations[name]) / layers, 2),
        )
        for name in ranked
    ]

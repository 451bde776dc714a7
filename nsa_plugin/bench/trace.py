"""One layer's kernels by time, from SGLang's own profiler."""

from __future__ import annotations

import gzip
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from nsa_plugin.local_server.server import Server

Event = dict[str, Any]


class KernelTime(TypedDict):
    """A kernel's share of one layer: its total over the model, divided by the layers."""

    kernel: str
    microseconds: float
    launches: float


def record(server: Server, prompts: list[list[int]], new_tokens: int) -> list[Event]:
    """Return what ran on the GPU while the server answered."""
    with tempfile.TemporaryDirectory(prefix="nsa-plugin-trace-") as folder:
        server.request("/start_profile", {"output_dir": folder, "activities": ["GPU"]})
        server.generate(prompts, [new_tokens] * len(prompts))
        server.request("/stop_profile", {})
        path = min(Path(folder).glob("*.gz"))  # each rank writes one, and this is the first's
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")]


def launches_by_size(events: Sequence[Event]) -> dict[int, list[list[Event]]]:
    """Group events by launch, and launches by their count of events. A graph is one launch."""
    by_launch = defaultdict(list)
    for event in events:
        by_launch[event["args"]["correlation"]].append(event)
    by_size = defaultdict(list)
    for launch in by_launch.values():
        by_size[len(launch)].append(launch)
    return by_size


def last_target_replay(events: Sequence[Event]) -> list[Event]:
    """The target's graph is the one that runs every round and has the most kernels."""
    by_size = launches_by_size(events)
    return by_size[max(size for size, launches in by_size.items() if len(launches) > 1)][-1]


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

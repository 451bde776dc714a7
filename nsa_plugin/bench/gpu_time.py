"""How long the GPU worked for a prefill and for a round, without its waits for the host."""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from nsa_plugin.bench.trace import Event, launches_by_size

REPLY_TOKENS = 12
"""Each request generates this many while it is traced, one in each round."""


class GpuTime(NamedTuple):
    prefill_ms: float
    round_ms: float


def from_trace(events: Sequence[Event]) -> GpuTime:
    """Divide the trace of one batch, which was prefilled and then generated `REPLY_TOKENS`.

    A trace does not say where prefill ends, and the overlap scheduler may run a round too many.
    So rounds are counted by the largest graph that each replays once, and prefill is the rest.
    """
    starts = _round_starts(events)
    stretches = [0.0] * (len(starts) + 1)
    covered = -float("inf")
    for event in sorted(events, key=lambda event: event["ts"]):
        # Kernels overlap, on other streams or by programmatic dependent launch.
        start, end = max(event["ts"], covered), event["ts"] + event["dur"]
        stretches[bisect.bisect_right(starts, event["ts"])] += max(0, end - start)
        covered = max(covered, end)
    before, *rounds, after = stretches
    one_round = statistics.median(rounds)
    # The first round's draft lies before its graph, and makes a whole round with the trace's end.
    return GpuTime(round((before + after - one_round) / 1000, 3), round(one_round / 1000, 3))


def _round_starts(events: Sequence[Event]) -> list[float]:
    by_size = launches_by_size(events)
    once_a_round = [
        size
        for size, launches in by_size.items()
        if size > 1 and abs(len(launches) - REPLY_TOKENS) <= 1
    ]
    if not once_a_round:
        raise ChildProcessError(
            "the trace has no graph that was replayed in every round, so GPU time cannot be "
            "divided: leave the decode graphs on, or pass --no-gpu-time"
        )
    return sorted(min(event["ts"] for event in launch) for launch in by_size[max(once_a_round)])

"""The figures of one column, as the JSON report has them. Most are keyed by a load's name."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TypedDict

from nsa_plugin.bench.agreement import Distance
from nsa_plugin.bench.collectives import Modelled
from nsa_plugin.bench.trace import KernelTime


class Figure(TypedDict):
    median: float
    min: float
    max: float
    mean: float
    """For a cost that only some runs meet, such as a sampling verifier's."""


class Result(TypedDict):
    first_token_ms: dict[str, Figure]
    turn_ms: dict[str, Figure]
    round_ms: dict[str, Figure]
    gpu_first_token_ms: dict[str, float]
    """How long a kernel or a copy was running, in further runs under the profiler."""
    gpu_turn_ms: dict[str, float]
    gpu_round_ms: dict[str, float]
    turn_span_ms: dict[str, float]
    """From a turn's first kernel to its last, in the runs that gave its GPU time."""
    turn_host_ms: dict[str, Figure]
    """How long the host spent in the forward passes, in the runs that gave `turn_ms`."""
    turn_in_graph: dict[str, bool]
    """Whether every forward pass of the model replayed a prefill graph, in those runs."""
    token_ms: dict[str, Figure]
    """With all ranks served: the time between a request's tokens, at real acceptance."""
    acceptance: dict[str, float]
    """With all ranks served, and drafts: the tokens that a round gave a request."""
    kv_gib: float
    """The KV cache, and what is free beside it once graphs are captured."""
    active: list[str]
    kernels: dict[str, list[KernelTime]]
    modelled_first_token_ms: dict[str, Modelled]
    """The measured median, with published times for the collectives that one GPU leaves out."""
    modelled_turn_ms: dict[str, Modelled]
    collectives: dict[str, dict[str, float]]
    """What the plugin's split exchanged for one first token or turn, by its own count."""
    logprob_distance: dict[str, dict[str, Distance]]
    """From stock's first run, by load and phase. For stock, it is that of its second run."""
    logprob_limit: dict[str, float]
    """The largest mean distance that passes, which follows from stock's own."""


def empty_result() -> Result:
    return Result(
        first_token_ms={},
        turn_ms={},
        round_ms={},
        gpu_first_token_ms={},
        gpu_turn_ms={},
        gpu_round_ms={},
        turn_span_ms={},
        turn_host_ms={},
        turn_in_graph={},
        token_ms={},
        acceptance={},
        kv_gib=0,
        active=[],
        kernels={},
        modelled_first_token_ms={},
        modelled_turn_ms={},
        collectives={},
        logprob_distance={},
        logprob_limit={},
    )


def has_figures(result: Result) -> bool:
    return bool(result["first_token_ms"] or result["turn_ms"] or result["round_ms"])


def figure(times: Sequence[float]) -> Figure:
    median, least, most = statistics.median(times), min(times), max(times)
    mean = round(statistics.mean(times), 3)
    return Figure(median=round(median, 3), min=round(least, 3), max=round(most, 3), mean=mean)

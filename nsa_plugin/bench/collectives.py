"""A model of the time that collectives would add to a first token measured on one GPU.

Nothing is taken to overlap a collective, and the local copies that stood in for the split's
collectives stay in the measured time.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from nsa_plugin.bench.families.family import Config
from nsa_plugin.bench.loads import Load
from nsa_plugin.serving.ranks.links import Link

COUNTERS = ("all_gathers", "all_gather_bytes", "all_to_alls", "all_to_all_bytes")
"""These are the running totals under "ranks" in a worker's status."""
_VALUE_BYTES = 2


class Modelled(TypedDict):
    """One first token, in milliseconds. `total` is the sum of the other three."""

    total: float
    measured: float
    tensor_parallel: float
    """The model's own collectives, which stock and the plugin both have."""
    split: float
    """The collectives of the rows that the plugin splits across ranks."""


def tensor_parallel_seconds(
    link: Link, rank: Config, load: Load, chunk_tokens: int, has_draft: bool
) -> float:
    """Add up a prefill's collectives under plain tensor parallelism.

    For each chunk, the model and its one-layer EAGLE draft all-reduce their embeddings, all-reduce
    twice in each layer, and all-gather their logits. A `chunk_tokens` below 1 means no chunks.
    """
    tokens = load.requests * load.tokens
    chunk_tokens = chunk_tokens if chunk_tokens > 0 else tokens
    models = 1 + has_draft
    all_reduces = models + 2 * (rank["num_hidden_layers"] + has_draft)
    seconds = 0.0
    for start in range(0, tokens, chunk_tokens):
        rows = min(chunk_tokens, tokens - start)
        requests = (start + rows - 1) // load.tokens - start // load.tokens + 1
        logits = requests * rank["vocab_size"] * link.ranks
        seconds += all_reduces * link.all_reduce_seconds(rows * rank["hidden_size"] * _VALUE_BYTES)
        seconds += models * link.all_gather_seconds(logits * _VALUE_BYTES)
    return seconds


def split_seconds(link: Link, counted: Mapping[str, float]) -> float:
    """Add up the collectives that a worker counted.

    The status has only totals, so each collective is given the mean size of its kind.
    """
    seconds = 0.0
    for count_key, bytes_key, time_of in (
        ("all_gathers", "all_gather_bytes", link.all_gather_seconds),
        ("all_to_alls", "all_to_all_bytes", link.all_to_all_seconds),
    ):
        if count := counted[count_key]:
            seconds += count * time_of(counted[bytes_key] / count)
    return seconds


def modelled(measured_ms: float, tensor_parallel_seconds: float, split_seconds: float) -> Modelled:
    tensor_parallel, split = tensor_parallel_seconds * 1000, split_seconds * 1000
    return Modelled(
        total=round(measured_ms + tensor_parallel + split, 3),
        measured=measured_ms,
        tensor_parallel=round(tensor_parallel, 3),
        split=round(split, 3),
    )

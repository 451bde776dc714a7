"""Whether sharing the indexer's rows among the ranks saves more than their link costs.

The times are an H200's, in nanoseconds for one layer. `python -m benchmarks.tune` measures them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.links import NVLINK

COPIED_BYTE_NS = 5.5e-4
SPLIT_LAUNCHES_NS = 80_000
"""What a split adds on the host, which sets the pace of a short batch."""
_SCORE_HEAD_NS, _TOPK_SCORE_NS = 2.2e-4, 3e-3


class Ranks(NamedTuple):
    size: int = 1
    slowdown: int = 1
    """How many times slower than NVLink their link is."""
    gpu: Gpu = Gpu()
    """The slowest among them."""


def causal_pairs(new: Sequence[int], total: Sequence[int]) -> float:
    """Count the tokens that all rows see. Each request has `new` rows, of `total` tokens."""
    return sum(n * (t - n / 2) for n, t in zip(new, total, strict=True))


def selecting_ns(scores: float, index_heads: int, gpu: Gpu) -> float:
    """Return the time to compute so many scores, and to select among them."""
    return scores * (index_heads * _SCORE_HEAD_NS * gpu.matrix_slowdown + _TOPK_SCORE_NS)


def split_wins(unsplit_ns: float, selected: int, ranks: Ranks) -> bool:
    """`selected` counts the entries of all rows, which the ranks then all-gather."""
    link = NVLINK.all_gather_seconds(selected * 4) * 1e9 * ranks.slowdown
    cost = link + selected * 4 * COPIED_BYTE_NS + SPLIT_LAUNCHES_NS
    return unsplit_ns * (1 - 1 / ranks.size) > cost

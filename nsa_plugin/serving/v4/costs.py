"""Which route is fastest for a batch of DeepSeek-V4, from `python -m benchmarks window topk`."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.ranks.costs import Ranks, causal_pairs, selecting_ns, split_wins

MAX_HEADS = 16
"""Stock pads a rank's heads to 64. More than these have not been timed."""
MIN_UNION_ROWS = 512
"""Fewer rows make too few unions to fill the GPU, where the gathering kernel splits each row."""
INDEXED_RATIO = 4
"""The indexer has one key for so many tokens."""
MAX_TOPK_REQUEST = 32768
"""Up to so many tokens, stock's top-k saves less than its plan and page tables would cost."""
MAX_CAPTURED_QUERY_ROWS = 1024
"""A prefill graph of up to so many tokens captures the index queries of all its rows. A larger one
keeps the GPU busy while the host launches those of only this rank's share."""
_MAX_CANDIDATES = {8: 8, 16: 12}
"""By heads: a row may choose among this many tokens for each that it selects. With more, its
neighbours select other tokens, and their union would hold as many as they read singly."""
_INDEX_QUERY_HEAD_NS = 0.35
"""Projecting, rotating and quantising one head of a row. This is an estimate from its size."""


def union_wins(heads: int, candidates: int, selected: int) -> bool:
    """A row of the batch selects up to `selected` compressed tokens among up to `candidates`."""
    return candidates <= _MAX_CANDIDATES[8 if heads <= 8 else 16] * selected


def topk_by_blocks_wins(rows: int, keys: int) -> bool:
    """Whether V4.1 should find each row's best blocks first, which takes three more launches.

    The top-k passes over a row several times, and the blocks' maxima take one pass.
    """
    return keys > 2**15 and rows * keys >= 2**24


def splitting_scores_wins(
    new: Sequence[int],
    total: Sequence[int],
    top_k: int,
    index_heads: int,
    ranks: Ranks,
    ratio: int = INDEXED_RATIO,
) -> bool:
    """A layer computes one score for every `ratio` tokens that a row sees."""
    scores = causal_pairs(new, total) / ratio
    queries = sum(new) * index_heads * _INDEX_QUERY_HEAD_NS * ranks.gpu.matrix_slowdown
    unsplit = queries + selecting_ns(scores, index_heads, ranks.gpu)
    return split_wins(unsplit, sum(new) * top_k, ranks)

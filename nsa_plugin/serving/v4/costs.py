"""Which route is fastest for a batch of DeepSeek-V4, from `python -m benchmarks window topk`."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.ranks.costs import Ranks, causal_pairs, selecting_ns, split_wins

MAX_HEADS = 16
"""Stock pads a rank's heads to 64. More than these have not been timed."""
MIN_UNION_ROWS = 512
"""Fewer rows make too few bands to fill the GPU, where the gathering kernel splits each row."""
INDEXED_RATIO = 4
"""The indexer has one key for so many tokens."""
MAX_TOPK_REQUEST = 32768
"""Up to so many tokens, stock's top-k saves less than its plan and page tables would cost."""
V41_GRAPH_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 3072, 4096, 6144, 8192)
"""V4.1's prefill graphs took 5.5 GiB for these sizes, and 10.6 for all of SGLang's. Few will do,
since launching the shortest batch eagerly took as long as replaying the largest graph."""
_MAX_CANDIDATES = {8: 8, 16: 12}
"""By heads: a row may choose among this many tokens for each that it selects. With more, its
neighbours select other tokens, and a band would read as many as its rows do singly."""
_INDEX_QUERY_HEAD_NS = 0.35
"""Projecting, rotating and quantising one head of a row. This is an estimate from its size."""


def bands_win(heads: int, candidates: int, selected: int) -> bool:
    """A row of the batch selects up to `selected` compressed tokens among up to `candidates`."""
    return candidates <= _MAX_CANDIDATES[8 if heads <= 8 else 16] * selected


def splitting_scores_wins(
    new: Sequence[int], total: Sequence[int], top_k: int, index_heads: int, ranks: Ranks
) -> bool:
    scores = causal_pairs(new, total) / INDEXED_RATIO
    queries = sum(new) * index_heads * _INDEX_QUERY_HEAD_NS * ranks.gpu.matrix_slowdown
    unsplit = queries + selecting_ns(scores, index_heads, ranks.gpu)
    return split_wins(unsplit, sum(new) * top_k, ranks)

"""Check sampled rows of DeepSeek-V4.1's selection.

Some of a row's scores are compared with float64. What was selected from the scores must be exact.
A graph's rows are as wide as the context limit, so no check computes all of their scores.
"""

from __future__ import annotations

import torch

from nsa_plugin.reference import blocks as by_blocks
from nsa_plugin.reference import select
from nsa_plugin.reference.fp4_scores import read_fp4_keys
from nsa_plugin.verify.comparison import Comparison, compare
from nsa_plugin.verify.report import Place

TOLERANCE = 2**-8
"""Of the largest sum of a score's absolute terms in its row. Stock's decode rounds to as much."""
SPREAD_SCORES = 512
"""So many are checked from a row's first key to its last, besides those that it selects."""


def compare_selection(
    place: Place,
    name: str,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    requests: torch.Tensor,
    scores: torch.Tensor,
    picked: torch.Tensor,
    published: torch.Tensor | None = None,
) -> list[Comparison]:
    """`scores` has a column for each key. `published` are the rows' candidate blocks."""
    keys = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    rows = (q, weights, lengths, requests, scores, picked)
    found = _compare_columns(place, name, cache, page_size, page_table, *rows, keys, lengths)
    if published is not None:
        expected = select.select_topk(*by_blocks.block_maxima(scores, lengths), published.shape[1])
        found.insert(1, compare(place, f"{name}'s candidate blocks", expected, published))
    return found


def compare_among_candidates(
    place: Place,
    name: str,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    requests: torch.Tensor,
    scores: torch.Tensor,
    picked: torch.Tensor,
    blocks: torch.Tensor,
) -> list[Comparison]:
    """`scores` has a column for each key of `blocks`, which ascend."""
    keys = by_blocks.keys_of(blocks, lengths)
    rows, seen = (q, weights, lengths, requests, scores, picked), (keys >= 0).sum(1).int()
    return _compare_columns(place, name, cache, page_size, page_table, *rows, keys, seen)


def _compare_columns(
    place: Place,
    name: str,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    requests: torch.Tensor,
    scores: torch.Tensor,
    picked: torch.Tensor,
    keys: torch.Tensor,
    seen: torch.Tensor,
) -> list[Comparison]:
    """`keys` has the position of each score's key. Only a row's first `seen` scores count."""

    def slots_of(columns: torch.Tensor) -> torch.Tensor:
        positions = keys.gather(1, columns.clamp(min=0)).where(columns >= 0, -1)
        return select.gather_kv_slots(page_table, positions, page_size, table_rows=requests)

    top_k = picked.shape[1]
    best = select.select_topk(scores, seen, top_k).long()
    last = seen.clamp(1, scores.shape[1])[:, None] - 1
    spread = torch.arange(SPREAD_SCORES, device=q.device) * last // (SPREAD_SCORES - 1)
    columns = torch.cat([best.clamp(min=0), spread], 1)

    slots = slots_of(columns).clamp(min=0)
    values = read_fp4_keys(cache, page_size, slots.flatten()).unflatten(0, slots.shape)
    terms = (values @ q.double().mT).relu() * weights.double()[:, None]
    expected, actual = terms.sum(2), scores.gather(1, columns)
    bound = TOLERANCE * terms.abs().sum(2).amax(1, keepdim=True)
    # A row with at most top-k keys needs no scores. Nor is one known if an input was not finite.
    is_known = (lengths[:, None] > top_k) & bound.isfinite()
    is_wrong = is_known & ~((actual - expected).abs() <= bound)
    return [
        compare(place, f"{name}'s sampled scores", expected, actual, is_wrong),
        compare(place, name, slots_of(best), picked),
    ]

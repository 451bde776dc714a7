"""Whether sharing a prefill's selection among ranks pays. Times are an H200's, for one layer."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.ranks import costs
from nsa_plugin.verify.block_selection import Rule

_TOKEN_KEY_NS, _POOLED_KEY_NS = 3.3e-4, 2.3e-3
"""Scoring a key for one row, and selecting: where each token has a key, and where a block has."""


def split_wins(
    new: Sequence[int], total: Sequence[int], rule: Rule, sharers: int, ranks: costs.Ranks
) -> bool:
    """So many `sharers` make each selection. All ranks take part in one all-gather."""
    if max(total) <= rule.top_k * rule.block_size:  # every row then takes every block
        return False
    keys = costs.causal_pairs(new, total) / rule.tokens_per_key
    each = _POOLED_KEY_NS if rule.is_pooled else _TOKEN_KEY_NS
    gathered = sum(new) * rule.top_k * ranks.size // sharers
    unsplit = keys * each * ranks.gpu.matrix_slowdown
    return costs.split_wins(unsplit, gathered, ranks._replace(size=sharers))

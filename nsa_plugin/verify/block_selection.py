"""Check the blocks that sampled rows selected, against all of their scores in float64."""

from __future__ import annotations

from typing import NamedTuple

import torch

from nsa_plugin.verify.block_rows import SampledRows, read_cache
from nsa_plugin.verify.comparison import Comparison, compare_large
from nsa_plugin.verify.report import Place

TOLERANCE = 2**-9
"""Of a row's largest score. Blocks that are this near to the last place may change places."""
_KEYS_AT_ONCE = 2**14


class Rule(NamedTuple):
    """How a model selects blocks."""

    block_size: int
    top_k: int
    is_pooled: bool = False
    """Qwen's: a finished block has one key, all heads share a score, and the open block is added.
    Otherwise MiniMax's: each head takes a block's best key, and forced blocks count towards k."""
    first_blocks: int = 0
    last_blocks: int = 0

    @property
    def tokens_per_key(self) -> int:
        return self.block_size if self.is_pooled else 1

    @property
    def width(self) -> int:
        """The most blocks that a row selects."""
        return self.top_k + self.is_pooled


def compare_blocks(
    place: Place,
    name: str,
    rows: SampledRows,
    rule: Rule,
    keys: torch.Tensor,
    q: torch.Tensor,
    blocks: torch.Tensor,
) -> list[Comparison]:
    """`q` is [rows, heads, width] and `blocks` [rows, selections, n].

    A report's column is a block's number, and its values say how often the block is selected.
    """
    scores = _block_scores(rows, rule, keys[:, 0], q.double())
    # One more column stands for every block that lies past the table.
    scores = torch.nn.functional.pad(scores, (0, 1))
    number = torch.arange(scores.shape[2], device=q.device)
    tokens = rows.positions[:, None, None] + 1
    begun = (tokens + rule.block_size - 1) // rule.block_size
    competing = tokens // rule.block_size if rule.is_pooled else begun
    competes, is_open = number < competing, (number >= competing) & (number < begun)
    is_forced = competes & ((number < rule.first_blocks) | (number >= competing - rule.last_blocks))

    free = scores.where(competes & ~is_forced, 0)
    margin = TOLERANCE * free.abs().amax(2, keepdim=True)
    ranked = free.masked_fill(is_forced, torch.inf).masked_fill(~competes, -torch.inf)
    last_place = ranked.topk(min(rule.top_k, len(number)), 2).values[..., -1:]
    must = is_open | is_forced | (competes & (ranked > last_place + margin))
    may = must | (competes & (ranked >= last_place - margin))

    times = torch.zeros_like(scores, dtype=torch.int32)
    times.scatter_add_(2, blocks.long().clamp(0, len(number) - 1), (blocks >= 0).int())
    surplus = times.sum(2, keepdim=True) - competing.clamp(max=rule.top_k) - (begun - competing)
    is_wrong = (must & (times == 0)) | (times > may.int())
    is_miscounted = torch.where(times == 0, surplus < 0, surplus > 0) & may & ~must
    is_wrong |= is_miscounted & ~is_wrong.any(2, keepdim=True)
    is_wrong &= rows.is_known[:, None, None] & margin.isfinite()
    expected = torch.where(times == 1, 0, may.int())
    return [
        compare_large(
            place,
            name if blocks.shape[1] == 1 else f"{name} of head {head}",
            expected[:, head],
            times[:, head],
            is_wrong[:, head],
            note="the column is a block, and the values say how often it is selected",
        )
        for head in range(blocks.shape[1])
    ]


def _block_scores(
    rows: SampledRows, rule: Rule, keys: torch.Tensor, q: torch.Tensor
) -> torch.Tensor:
    """Return [rows, selections, blocks], for all blocks that the table has room for."""
    each, pieces = rule.tokens_per_key, []
    for first in range(0, rows.most_tokens, _KEYS_AT_ONCE * each):
        end = min(first + _KEYS_AT_ONCE * each, rows.most_tokens)
        tokens = torch.arange(first, end, each, device=q.device).expand(len(q), -1)
        products = q @ read_cache(keys, rows.slots(tokens) // each).mT
        if rule.is_pooled:
            pieces.append(products.relu().sum(1, keepdim=True))
        else:
            pieces.append(products.unflatten(2, (-1, rule.block_size)).amax(3))
    return torch.cat(pieces, 2)

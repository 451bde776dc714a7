"""Who serves a batch: our masked kernel, our gathering kernel, our top-k, or stock.

The figures come from `python -m benchmarks attention`, and top-k's from whole layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MOST_GATHERED_HEADS = {"bf16": 16, "FP8": 32}
"""With more, stock's kernels waste little on padding, and read each token less often."""
MOST_MASKED_HEADS = 64
WORKSPACE_BYTES = 2**29
"""The most that the masked form may take for a batch's expanded keys and values, and its mask."""
MOST_STOCK_GRAPH_TOKENS = 2048
"""Up to here a prefill graph keeps stock's pause for attention, which has fewer launches."""
MOST_TOPK_DECODE_ROWS = 16
"""Up to here a layer is faster with our top-k, which the attention kernel can start behind."""

_GATHERED_ROW_NS = {("bf16", 8): 320, ("bf16", 16): 355, ("FP8", 8): 265, ("FP8", 16): 360}
_OTHER_ROW_NS = {"bf16": 480, "FP8": 750}
_ABSORBED_HEAD_NS = 1.0
_MULTIPLY_ADD_NS = 2.75e-6
_EXPANDED_BYTE_NS = 8e-4
_PROCESSORS, _QUERY_TILE = 132, 128


class Rank(NamedTuple):
    heads: int
    key_width: int
    value_width: int
    kv: str
    """The cache: "bf16" or "FP8"."""

    def expanded_bytes(self) -> int:
        """A token's latent, its expansion, and its keys once more with their rotary channels."""
        return 2 * (576 + self.heads * (2 * self.key_width - 64 + self.value_width))


def masked_wins(rank: Rank, new: Sequence[int], total: Sequence[int], top_k: int) -> bool:
    """Whether a prefill batch is faster in multi-head form. The lengths are its requests'."""
    expansion = sum(total) * rank.expanded_bytes()
    if max(total) <= top_k or expansion + sum(new) * max(total) // 8 > WORKSPACE_BYTES:
        return False
    pairs = 0
    for queries, keys in zip(new, total, strict=True):
        tiles = -(-queries // _QUERY_TILE)
        pairs += tiles * _QUERY_TILE * (keys - max(queries - _QUERY_TILE, 0) // 2)
    # A tile runs on one multiprocessor, so the longest one is a floor.
    work = max(pairs * rank.heads, _QUERY_TILE * max(total) * _PROCESSORS)
    masked = work * (rank.key_width + rank.value_width) * _MULTIPLY_ADD_NS
    masked += expansion * _EXPANDED_BYTE_NS

    row = _GATHERED_ROW_NS.get((rank.kv, -(-rank.heads // 8) * 8), _OTHER_ROW_NS[rank.kv])
    full_rows = sum(n * min(t - n / 2, top_k) / 2048 for n, t in zip(new, total, strict=True))
    return masked < full_rows * row + sum(new) * rank.heads * _ABSORBED_HEAD_NS

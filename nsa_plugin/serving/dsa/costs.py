"""Which route is fastest for a batch, from its lengths on the host.

The times are an H200's, in nanoseconds for one layer. `python -m benchmarks.tune` measures them.
On another gpu, what is bound by matrix products is scaled.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention.parts import FLASHMLA_HEADS
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.costs import (
    COPIED_BYTE_NS,
    SPLIT_LAUNCHES_NS,
    Ranks,
    causal_pairs,
    selecting_ns,
    split_wins,
)
from nsa_plugin.serving.ranks.links import NVLINK

MAX_GATHERED_HEADS = {"bf16": 16, "FP8": 32}
"""With more, stock's kernels waste little on padding, and read each token less often."""
MAX_MASKED_HEADS = 64
WORKSPACE_BYTES = 2**29
"""The most that a batch's expanded keys, values and mask may take, or its dequantised keys."""
MAX_UNMASKED_GRAPH_TOKENS = 2048
"""Up to here a prefill graph cannot take the masked form, whose break has more launches."""
MAX_HOST_BOUND_ROWS = 2048
"""Up to here a batch without a graph waits for the host, so split attention would only slow it."""
MAX_TOPK_DECODE_ROWS = 16
"""Up to here our top-k costs a layer little or nothing, and gives a rerun the same bits."""
MAX_TOPK_ROW = 8192
"""Past this many keys, the prefill top-k of SGLang 1.0.1 is faster than ours, its copy included."""
MIN_ROUTER_ROWS = 512
"""With fewer, splitting a float32 router's weights into bf16 terms costs as much as it saves."""

_GATHERED_ROW_NS = {("bf16", 8): 320, ("bf16", 16): 355, ("FP8", 8): 265, ("FP8", 16): 360}
_OTHER_ROW_NS = {"bf16": 480, "FP8": 750}
_FLASHMLA_ROW_NS = 480
_ABSORBED_HEAD_NS = 1.0
_MULTIPLY_ADD_NS = 2.75e-6
_EXPANDED_BYTE_NS = 8e-4
_QUERY_TILE = 128
_ABSORBED_MULTIPLY_ADDS = 1088
"""For one head, and one pair of a query and a key."""
_QUERY_BYTES, _OUTPUT_BYTES, _FULL_ROW = 1152, 1024, 2048


class Attention(enum.Enum):
    STOCK = "stock"
    GATHERED = "gathered"
    """Each row reads the cache rows that it selected."""
    MASKED = "masked"
    """Keys and values are expanded by head, and the selection masks a dense product."""
    SPLIT = "split"
    """Gathered, but each rank attends with all ranks' heads on its share of the rows."""
    PARTS = "parts"
    """Gathered by FlashMLA, in fixed parts of each row's selection that we then merge."""


class SplitWait(enum.IntEnum):
    """How long the GPU waits for the host to launch split attention, by where a batch runs."""

    NO_GRAPH = 400_000
    GRAPH = SPLIT_LAUNCHES_NS
    SHORT_BREAK = 20_000
    """A graph that breaks only for attention's kernel leaves the host time to spare. This is an
    estimate of the gaps between the launches."""


class Heads(NamedTuple):
    """One rank's attention heads."""

    heads: int
    key_width: int
    value_width: int
    kv: str
    """The cache: "bf16" or "FP8"."""

    def expanded_bytes(self) -> int:
        """A token's latent, its expansion, and its keys once more with their rotary channels."""
        return 2 * (576 + self.heads * (2 * self.key_width - 64 + self.value_width))


@dataclass(frozen=True)
class Prefill:
    new: Sequence[int]
    """Each request's new tokens, which are the batch's rows."""
    total: Sequence[int]
    """Each request's tokens, with its prefix."""
    top_k: int
    split_wait: SplitWait = SplitWait.GRAPH

    @property
    def needs_scores(self) -> bool:
        return max(self.total) > self.top_k

    def full_rows(self) -> float:
        """Return the selected keys of all rows, in units of the rows that were timed."""
        requests = zip(self.new, self.total, strict=True)
        return sum(n * min(t - n / 2, self.top_k) for n, t in requests) / _FULL_ROW


def fastest_attention(
    batch: Prefill, shape: Heads, ranks: Ranks, others: Collection[Attention]
) -> Attention:
    """Choose between the gathered form and those `others` that can serve the batch."""
    absorbing = sum(batch.new) * shape.heads * _ABSORBED_HEAD_NS * ranks.gpu.matrix_slowdown
    times = {Attention.GATHERED: absorbing + _gathered_ns(batch, shape, ranks.gpu)}
    if Attention.MASKED in others:
        times[Attention.MASKED] = _masked_ns(batch, shape, ranks.gpu)
    if Attention.SPLIT in others:
        times[Attention.SPLIT] = absorbing + _split_ns(batch, shape, ranks)
    return min(times, key=times.__getitem__)


def splitting_scores_wins(batch: Prefill, index_heads: int, ranks: Ranks, pool: int = 1) -> bool:
    """`pool` tokens share an index key."""
    pairs = causal_pairs(batch.new, batch.total) / pool
    unsplit = selecting_ns(pairs, index_heads, ranks.gpu)
    return split_wins(unsplit, sum(batch.new) * batch.top_k, ranks)


def _gathered_ns(batch: Prefill, shape: Heads, gpu: Gpu) -> float:
    heads = 8 * cdiv(shape.heads, 8)
    reads = _GATHERED_ROW_NS.get((shape.kv, heads), _OTHER_ROW_NS[shape.kv])
    products = heads * _FULL_ROW * _ABSORBED_MULTIPLY_ADDS * _MULTIPLY_ADD_NS * gpu.matrix_slowdown
    return batch.full_rows() * max(reads, products)


def _masked_ns(batch: Prefill, shape: Heads, gpu: Gpu) -> float:
    expansion = sum(batch.total) * shape.expanded_bytes()
    mask = sum(batch.new) * max(batch.total) // 8
    if not batch.needs_scores or expansion + mask > WORKSPACE_BYTES:
        return math.inf
    pairs = 0
    for queries, keys in zip(batch.new, batch.total, strict=True):
        tiles = cdiv(queries, _QUERY_TILE)
        pairs += tiles * _QUERY_TILE * (keys - max(queries - _QUERY_TILE, 0) // 2)
    # A tile runs on one SM, so the longest one is a floor.
    work = max(pairs * shape.heads, _QUERY_TILE * max(batch.total) * gpu.sms)
    products = work * (shape.key_width + shape.value_width) * _MULTIPLY_ADD_NS
    return products * gpu.matrix_slowdown + expansion * _EXPANDED_BYTE_NS


def _split_ns(batch: Prefill, shape: Heads, ranks: Ranks) -> float:
    dequantised = sum(batch.total) * _QUERY_BYTES if shape.kv == "FP8" else 0
    if dequantised > WORKSPACE_BYTES:
        return math.inf
    rows = sum(batch.new)
    # The slowest rank's rows are as long as any, and its blocks run in whole waves.
    blocks = cdiv(rows, ranks.size) * cdiv(shape.heads * ranks.size, FLASHMLA_HEADS)
    fullness = min(max(batch.total), batch.top_k) / _FULL_ROW
    in_whole_waves = cdiv(blocks, ranks.gpu.sms) * ranks.gpu.sms
    kernel = in_whole_waves * fullness * _FLASHMLA_ROW_NS * ranks.gpu.matrix_slowdown
    exchanged = [rows * shape.heads * width for width in (_QUERY_BYTES, _OUTPUT_BYTES)]
    link = sum(map(NVLINK.all_to_all_seconds, exchanged)) * 1e9 * ranks.slowdown
    return kernel + link + (sum(exchanged) + dequantised) * COPIED_BYTE_NS + batch.split_wait

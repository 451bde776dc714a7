"""Which prefill graphs a server would like, and which of those its memory allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nsa_plugin.serving.stock.changes import Mark

MAX_TOKENS = 8192
"""A longer batch keeps the GPU busy without a graph."""
MAX_SHARE = 0.1
"""The most that graphs which we chose may take of the KV pool's memory."""
FEW_SIZES = (4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
"""Each is at most twice the one before, since SGLang pads no batch to more than twice its size."""


class GraphCost(NamedTuple):
    """A model's prefill graphs share their activations, and each keeps some memory of its own."""

    shared_token_bytes: int
    """For each token of the largest graph."""
    graph_bytes: int

    def of(self, sizes: Sequence[int]) -> int:
        return max(sizes, default=0) * self.shared_token_bytes + len(sizes) * self.graph_bytes


@dataclass
class GraphPlan:
    """It is made from the flags, and settled in each worker when that sizes its KV pool."""

    sizes: list[int]
    """Each graph's tokens, ascending."""
    stock_sizes: list[int]
    """Those that SGLang would capture without us, and has left room for."""
    cost: GraphCost
    is_sized_by_operator: bool = False
    reserved_bytes: int | None = None
    kv_tokens: int = 0
    """What the KV pool gives up for `reserved_bytes`."""

    def added_bytes(self, sizes: Sequence[int]) -> int:
        return self.cost.of(sizes) - self.cost.of(self.stock_sizes)

    def sizes_within(self, pool_bytes: int) -> list[int]:
        """Short batches gain most, so the sizes are thinned and then the largest go first."""
        limit = pool_bytes * MAX_SHARE
        if self.is_sized_by_operator or self.added_bytes(self.sizes) <= limit:
            return self.sizes
        sizes = [size for size in self.sizes if size in FEW_SIZES or size in self.stock_sizes]
        while self.added_bytes(sizes) > limit:
            sizes.pop()
        return sizes


PLAN: Mark[GraphPlan] = Mark("_nsa_plugin_graph_plan")
"""On the server's arguments, if we added graphs."""

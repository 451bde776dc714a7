"""Which kernels serve a batch, decided once from host lengths, and the count of what then ran."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from nsa_plugin.counters import BATCHES, Row
from nsa_plugin.serving.stock.changes import Mark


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


@dataclass(frozen=True)
class Route:
    """Every rank of a group comes to the same one, or their collectives would not match."""

    attention: Attention
    exact_topk: bool
    split_indexer: bool = False
    """Whether each rank scores only its share of the rows."""


class Work:
    """Counts one batch, once for each kernel that is launched for it.

    A graph's kernels are launched when it is captured, and counted when it is replayed.
    """

    def __init__(self, is_graph: bool) -> None:
        self._is_graph = is_graph
        self._rows: tuple[Row, ...] = ()
        self.replay = BATCHES.event()

    def launched(self, part: str, kernel: str) -> None:
        if (part, kernel) in self._rows:
            return
        self._rows += ((part, kernel),)
        if self._is_graph:
            self.replay = BATCHES.event(*self._rows)
        else:
            BATCHES.add(part, kernel)


WORK: Mark[Work] = Mark("nsa_plugin_work")
"""On whatever stands for the current batch: the DSA backend's metadata, or V4's backend."""

"""One batch of DeepSeek-V4 or V4.1, and the kernels that it is routed to."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nsa_plugin.serving.batch import Batch

if TYPE_CHECKING:
    from nsa_plugin.serving.v4.indexer.selection import Selection
    from nsa_plugin.serving.v4.v41_indexer.keys import SeenKeys


class Route(NamedTuple):
    """Every rank of a group comes to the same one, or their collectives would not match."""

    union_ratios: frozenset[int] = frozenset()
    """The ratios at which neighbouring rows share enough tokens to attend to their union."""
    needs_scores: bool = False
    """Whether any row has more index keys than top-k."""
    exact_topk: bool = False


class IndexerInputs(NamedTuple):
    indexer: Any
    q_lora: torch.Tensor
    gates: torch.Tensor


class V4Batch(Batch):
    route = Route()
    page_table: torch.Tensor
    """Stock's, with a row for each of the batch's. It is set when the first layer selects."""
    selection: Selection | None = None
    """For all of the batch's rows, unless they are split. The first layer makes it for all."""
    keys: dict[int, SeenKeys] | None = None
    """V4.1's counterpart, by ratio."""
    tail: V4Batch | None = None
    """Under V4.1's bounded replay: the rows that the later layers have."""
    before_break: Callable[[bool], tuple] | None = None
    """While a prefill graph is captured, from a layer's indexer until its break.

    It takes whether to capture the index queries. It returns a function that selects in the break,
    and then that function's arguments after the batch and its tables.
    """

    def begin_tail(self, new: Sequence[int]) -> V4Batch:
        """`new` has each request's rows in the tail, which are its last."""
        tail = copy.copy(self)
        tail.new, tail.rows, tail.split, tail.keys = tuple(new), sum(new), None, None
        self.tail = tail
        return tail

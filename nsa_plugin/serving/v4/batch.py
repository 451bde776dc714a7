"""One batch of DeepSeek-V4 or V4.1, and the kernels that it is routed to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nsa_plugin.serving.batch import Batch

if TYPE_CHECKING:
    from nsa_plugin.serving.v4.indexer.selection import Selection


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
    before_break: IndexerInputs | None = None
    """While a prefill graph is captured: a layer's inputs, from its indexer until its break."""

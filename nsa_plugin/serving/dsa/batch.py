"""One batch of DeepSeek-V3.2 or GLM, and the kernels that it is routed to."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.dsa.costs import Attention
from nsa_plugin.serving.dsa.protocols import StockMetadata

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.attention.split import Pages
    from nsa_plugin.serving.dsa.indexer.paged import FewRows


class Route(NamedTuple):
    """Every rank of a group comes to the same one, or their collectives would not match."""

    attention: Attention = Attention.STOCK
    exact_topk: bool = False


class DsaBatch(Batch):
    route = Route()
    metadata: StockMetadata
    """Stock's, once it has been built."""
    pages: Pages | None = None
    """For split attention on an FP8 cache. The first layer lays them out for all."""
    has_all_sinks = False
    """For split attention with sinks. The first layer gathers them for all."""
    few_rows: FewRows | None = None
    """How this rank's rows are scored. The first layer that selects decides for all."""

"""Larger prefill graphs, on the releases of SGLang whose default stops at 2,048 tokens."""

from __future__ import annotations

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.graphs.default import DefaultGraphs
from nsa_plugin.serving.graphs.plan import MAX_TOKENS, GraphCost
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock.seam import calls

_BUDGET = calls(
    f"{stock.INDEXER}._get_mqa_logits_budget_bytes",
    "device_index",
    "It keeps its first answer outside a graph, which graphs then use too.",
)
_LARGE_SIZES = (*range(2304, 4096, 256), *range(4096, MAX_TOKENS + 1, 512))
"""A batch is padded to the next one, so by an eighth at most."""


class ScoreBudget(Feature[DsaModel]):
    """Stock slices a prefill's scores to fit free memory, but in a graph it does not look at that.

    That matters only in graphs of more than 2,048 tokens.
    """

    name, switch = "scores in prefill graphs sized by free memory", "prefill"
    seams = (stock.INDEXER_CLASS, _BUDGET)

    def after_capture(self) -> None:
        for indexer in self.model.indexers[:1]:  # they share the answer
            _BUDGET(indexer, self.model.device.index)


class LargeGraphs(DefaultGraphs[DsaModel]):
    name, needs, turns_graphs_on = "larger prefill graphs", (ScoreBudget,), False

    @classmethod
    def sizes(cls, launch: Launch, stock_sizes: list[int]) -> list[int]:
        flags = launch.flags
        limit = min(flags.chunked_prefill_size, flags.max_total_tokens or MAX_TOKENS)
        return stock_sizes + [size for size in _LARGE_SIZES if stock_sizes[-1] < size <= limit]

    @classmethod
    def cost(cls, launch: Launch) -> GraphCost:
        """For one rank of V3.2, the graphs from 2,304 to 8,192 tokens took 2 GiB."""
        config = launch.model_config.hf_text_config
        return GraphCost(38 * config.hidden_size, 2**19 * config.num_hidden_layers)

"""Prefill graphs for DeepSeek-V4 and V4.1, which SGLang leaves off because of their memory."""

from __future__ import annotations

from typing import ClassVar

from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.graphs.default import DefaultGraphs
from nsa_plugin.serving.graphs.plan import FEW_SIZES, MAX_TOKENS, GraphCost
from nsa_plugin.serving.launch import LORA, Conflict, Launch, conflict, sglang_before
from nsa_plugin.serving.stock import flags, graphs, release
from nsa_plugin.serving.stock.seam import calls, overrides
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.own_heads import OwnHeadsInGraphs
from nsa_plugin.serving.v4.padding import PaddingInGraphs
from nsa_plugin.serving.v4.stock import BACKEND


class EagerImages(Feature[V4Model]):
    """V4.1 routes image tokens with another bias, and Engram treats them apart.

    A graph was captured on text alone, whoever attends in it.
    """

    name, switch = "batches with images outside prefill graphs", None
    seams = (
        overrides(
            f"{BACKEND}.can_run_prefill_cuda_graph",
            "forward_batch",
            "A batch with images runs eagerly.",
            since="0.5.23",
        ),
        calls(
            "sglang.srt.model_executor.forward_batch_info.ForwardBatch.contains_mm_inputs",
            "",
            "It says whether a batch has images.",
        ),
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        """Data-parallel ranks vote on graphs before their backends are asked."""
        is_alone = flags.attention_dp_size(launch.flags) == 1
        return launch.model_config.is_multimodal and launch.has_prefill_graphs and is_alone


class V4Graphs(DefaultGraphs[V4Model]):
    """Only our indexer keeps V4's graphs small."""

    name, turns_graphs_on = "prefill graphs", True
    seams = (*DefaultGraphs.seams, *graphs.RULE_SEAMS)
    needs: ClassVar[tuple[type[Feature], ...]] = (AttentionInGraphs, PrefillSelection, EagerImages)
    conflicts: ClassVar[tuple[Conflict, ...]] = (
        *DefaultGraphs.conflicts,
        LORA,
        conflict("the memory saver", lambda launch: launch.flags.enable_memory_saver),
        conflict("disaggregation", lambda launch: launch.flags.disaggregation_mode != "null"),
        conflict(
            "with DSPARK they need SGLang 1.0.1 or newer",
            lambda launch: (
                launch.flags.speculative_algorithm == "DSPARK" and release.is_before("1.0.1")
            ),
        ),
    )

    @classmethod
    def sizes(cls, launch: Launch, stock_sizes: list[int]) -> list[int]:
        return [size for size in stock_sizes if size <= MAX_TOKENS]

    @classmethod
    def cost(cls, launch: Launch) -> GraphCost:
        """This is fitted to V4-Flash. docs/usage.md compares it with what graphs took."""
        config = launch.model_config.hf_text_config
        return GraphCost(100 * config.hidden_size, 2**19 * config.num_hidden_layers)

    def reports(self) -> list[Report]:
        attention = self.model.get(AttentionInGraphs)
        was_captured = attention is not None and attention.was_captured
        return [Report.unless(self.name, None if was_captured else "SGLang captured none")]


class V41Graphs(V4Graphs):
    """Its weights leave a small pool. With few sizes, a tenth of that holds a whole chunk's."""

    needs = (AttentionInGraphs, OwnHeadsInGraphs, PaddingInGraphs, EagerImages)
    conflicts = (*V4Graphs.conflicts, sglang_before("1.0.1"))

    @classmethod
    def sizes(cls, launch: Launch, stock_sizes: list[int]) -> list[int]:
        return [size for size in stock_sizes if size in FEW_SIZES]

    @classmethod
    def cost(cls, launch: Launch) -> GraphCost:
        """docs/usage.md compares this with what graphs took."""
        config = launch.model_config.hf_text_config
        return GraphCost(76 * config.hidden_size, 2**19 * config.num_hidden_layers)

"""Where the fast path gives DeepSeek-V4 prefill graphs unasked. This is decided from the flags."""

from __future__ import annotations

from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.graphs import enable_graphs
from nsa_plugin.serving.stock.protocols import HfConfig, ResolvedFlags
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.indexer.topk import Topk


def turn_graphs_on(resolved: ResolvedFlags, config: HfConfig) -> None:
    """Only our indexer keeps the graphs small, so nothing may leave it to stock."""
    leaves_indexer_to_stock = (
        Topk.mismatch(config)
        or config.num_attention_heads > costs.MOST_HEADS * resolved.tp_size
        or resolved.enable_two_batch_overlap
        or resolved.enable_hisparse
        or resolved.enable_deepseek_v4_fp4_indexer
        or resolved.enable_return_indexer_topk
        or resolved.dsa_topk_backend != "sgl-kernel"
    )
    is_untried = (
        resolved.enable_memory_saver
        or resolved.speculative_algorithm == "DSPARK"
        or flags.has_lora(resolved)
        or resolved.disaggregation_mode != "null"
        or getattr(config, "vision_n_layers", False)
    )
    if not (leaves_indexer_to_stock or is_untried):
        enable_graphs(resolved)

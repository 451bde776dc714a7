"""Where the fast path gives V4 and V4.1 prefill graphs unasked. This is decided from the flags."""

from __future__ import annotations

from packaging.version import Version

from nsa_plugin.serving.stock import flags, release
from nsa_plugin.serving.stock.graphs import enable_graphs
from nsa_plugin.serving.stock.protocols import HfConfig, ResolvedFlags
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.model import is_v41


def turn_graphs_on(resolved: ResolvedFlags, config: HfConfig) -> None:
    """Only our indexer keeps V4's graphs small, so nothing may leave it to stock."""
    leaves_indexer_to_stock = (
        config.num_attention_heads > costs.MAX_HEADS * resolved.tp_size
        or resolved.enable_two_batch_overlap
        or resolved.enable_hisparse
        or resolved.enable_deepseek_v4_fp4_indexer
        or resolved.enable_return_indexer_topk
        or resolved.dsa_topk_backend != "sgl-kernel"
    )
    is_v41_or_dspark = is_v41(config) or resolved.speculative_algorithm == "DSPARK"
    is_untried = (
        (is_v41_or_dspark and Version("1.0.1") > release.SGLANG)
        or getattr(resolved, "enable_encoder_swa_bounded_replay", False)
        or resolved.enable_memory_saver
        or flags.has_lora(resolved)
        or resolved.disaggregation_mode != "null"
        or getattr(config, "vision_n_layers", False)
    )
    if leaves_indexer_to_stock or is_untried:
        return
    if is_v41(config):
        enable_graphs(resolved, only=costs.V41_GRAPH_SIZES)
    else:
        enable_graphs(resolved)

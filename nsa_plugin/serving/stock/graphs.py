"""Where SGLang keeps its choice of prefill graphs, and how it comes to have none for a model."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.protocols import PhaseGraphs, ServerArgs
from nsa_plugin.serving.stock.seam import calls, wraps, writes

_PHASE = "sglang.srt.model_executor.cuda_graph_config.PhaseConfig"
_SIZES = writes(f"{_PHASE}.bs", "It lists the prefill graphs that the fast path chose.")
_LARGEST = writes(f"{_PHASE}.max_bs", "It follows that list.")
_KIND = writes(f"{_PHASE}.backend", "Graphs that we turned on go off again if they cannot run.")
_PUBLISHED = calls("sglang.srt.runtime_context.get_exec", "", "It has a worker's choice of graphs.")
SEAMS = (_SIZES, _LARGEST, _KIND, _PUBLISHED)

RULES = wraps(
    "sglang.srt.arg_groups.cuda_graph_hook.disable_breakable_cudagraph_if_incompatible",
    "server_args?",
    "Of its rules against prefill graphs, we lift those for V4's cache and for images.",
    mirrored=True,
    older_path=f"{flags.MODULE}.ServerArgs._disable_breakable_cudagraph_if_incompatible",
)
_MODELS = "sglang.srt.configs.model_config"
_HAS_V4_CACHE = writes(
    f"{_MODELS}.uses_compressed_kv_attention|is_deepseek_v4", "Those rules hear no from it."
)
_GRAPHS_TAKE_IMAGES = writes(
    f"{_MODELS}.ModelConfig.is_multimodal_breakable_cuda_graph_supported",
    "Those rules hear yes from it, since we keep batches with images out of graphs.",
)
RULE_SEAMS = (RULES, _HAS_V4_CACHE, _GRAPHS_TAKE_IMAGES)


def apply_other_rules(rules: changes.Hook, server_args: ServerArgs) -> None:
    """Call stock's `RULES` as for a model without V4's cache, and without images."""
    model_config = flags.model_config(server_args)
    with (
        changes.replaced(_HAS_V4_CACHE, lambda config: False),
        changes.written(model_config, _GRAPHS_TAKE_IMAGES, True),
    ):
        rules(server_args)


def is_sized_by_operator(server_args: ServerArgs) -> bool:
    chosen = getattr(server_args, "_cuda_graph_config_locked", ())
    return ("prefill", "bs") in chosen or ("prefill", "max_bs") in chosen


def in_flags(server_args: ServerArgs) -> PhaseGraphs:
    return flags.resolved(server_args).cuda_graph_config.prefill


def in_worker() -> PhaseGraphs:
    return _PUBLISHED().graph.cuda_graph_config.prefill


def set_sizes(graphs: PhaseGraphs, sizes: Sequence[int]) -> None:
    """Without any size, the graphs are turned off."""
    if sizes:
        changes.write(graphs, _SIZES, list(sizes))
        changes.write(graphs, _LARGEST, sizes[-1])
    else:
        changes.write(graphs, _KIND, "disabled")

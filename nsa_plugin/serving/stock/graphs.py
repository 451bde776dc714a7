"""Prefill graphs for the fast path, where SGLang's default has none or stops at 2,048 tokens.

Without a graph, the host can take longer to launch a layer than the GPU takes to run it.
"""

from __future__ import annotations

from collections.abc import Container

import torch

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.flags import has_dp_attention
from nsa_plugin.serving.stock.protocols import ResolvedFlags
from nsa_plugin.serving.stock.seam import writes

_PHASE = "sglang.srt.model_executor.cuda_graph_config.PhaseConfig"
_SIZE_LIST = writes(f"{_PHASE}.bs", "The fast path adds larger prefill graphs.")
_LARGEST = writes(f"{_PHASE}.max_bs", "It follows that list.")
_KIND = writes(f"{_PHASE}.backend", "The fast path turns on DeepSeek-V4's prefill graphs.")
_SWITCHES = ("cuda_graph_backend_prefill", "disable_cuda_graph", "disable_prefill_cuda_graph")
LARGE_GRAPHS = Feature("larger prefill graphs", (_SIZE_LIST, _LARGEST))
MAX_TOKENS = 8192
_SIZES = (*range(2304, 4096, 256), *range(4096, MAX_TOKENS + 1, 512))
"""A batch is padded to the next one, so by an eighth at most."""


def add_large_graphs(resolved: ResolvedFlags) -> None:
    LARGE_GRAPHS.require("NSA_PLUGIN_FAST")
    graphs = resolved.cuda_graph_config.prefill
    if graphs.backend != "breakable" or not graphs.bs or not _is_plain(resolved):
        return
    limit = min(resolved.chunked_prefill_size, resolved.max_total_tokens or MAX_TOKENS)
    added = [size for size in _SIZES if max(graphs.bs) < size <= limit]
    if added and is_hopper(torch.device(resolved.device)):
        warn_once(
            f"the fast path adds prefill graphs of up to {added[-1]:,} tokens, which take more "
            f"memory. To keep SGLang's default, pass --cuda-graph-max-bs-prefill {graphs.max_bs}"
        )
        changes.write(graphs, _SIZE_LIST, [*graphs.bs, *added])
        changes.write(graphs, _LARGEST, added[-1])


def enable_graphs(resolved: ResolvedFlags, only: Container[int] = range(MAX_TOKENS + 1)) -> None:
    """Turn on the prefill graphs that SGLang has turned off for the model's sake alone.

    Of SGLang's sizes, those in `only` are kept.
    """
    graphs = resolved.cuda_graph_config.prefill
    is_chosen = any(getattr(resolved, flag) for flag in _SWITCHES)
    if graphs.backend != "disabled" or is_chosen or not _is_plain(resolved):
        return
    sizes = [size for size in graphs.bs or () if size in only]
    if sizes and is_hopper(torch.device(resolved.device)):
        Feature("prefill graphs", (*LARGE_GRAPHS.seams, _KIND)).require("NSA_PLUGIN_FAST")
        warn_once(
            f"the fast path turns on prefill graphs of up to {sizes[-1]:,} tokens, which take "
            "memory. To keep SGLang's default, pass --cuda-graph-backend-prefill disabled"
        )
        changes.write(graphs, _KIND, "breakable")
        changes.write(graphs, _SIZE_LIST, sizes)
        changes.write(graphs, _LARGEST, sizes[-1])


def _is_plain(resolved: ResolvedFlags) -> bool:
    """Otherwise graphs cannot mask, or SGLang has sized other buffers by them."""
    return (
        not resolved.enable_deterministic_inference
        and not has_dp_attention(resolved)
        and resolved.pp_size == resolved.attn_cp_size == 1
        and resolved.moe_a2a_backend == "none"
    )

"""What SGLang tells code that runs inside a forward pass, and its breaks in prefill graphs."""

from __future__ import annotations

from collections.abc import Callable

from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls

_UTILS = "sglang.srt.model_executor.runner_backend_utils"

ATTENTION_BACKEND = calls(
    "sglang.srt.model_executor.forward_context.get_attn_backend",
    "",
    "It tells a layer's hooks which backend serves the batch.",
)
IN_BREAKABLE_GRAPH = calls(
    f"{_UTILS}.breakable_cuda_graph.is_in_breakable_cuda_graph",
    "",
    "It says whether a breakable prefill graph is being captured or replayed.",
)
IN_PIECEWISE_GRAPH = calls(
    f"{_UTILS}.tc_piecewise_cuda_graph.is_in_tc_piecewise_cuda_graph",
    "",
    "It says the same of a piecewise prefill graph.",
)
GRAPH_CONTEXT = calls(
    f"{_UTILS}.tc_piecewise_cuda_graph.get_tc_piecewise_forward_context",
    "",
    "It gives a graph break the batch that is being replayed.",
)
_EAGER_ON_GRAPH = calls(
    f"{_UTILS}.breakable_cuda_graph.eager_on_graph", "...", "It makes a function a graph break."
)
BREAK_SEAMS = (ATTENTION_BACKEND, IN_BREAKABLE_GRAPH, GRAPH_CONTEXT, _EAGER_ON_GRAPH)


def graph_break(function: Callable[..., None]) -> Callable[..., None]:
    """Return a function that a prefill graph does not capture, but calls in every replay.

    It then gets the same tensors each time, which have rows for the graph's padding too.
    """
    return _EAGER_ON_GRAPH(True)(function)


def in_prefill_graph() -> bool:
    return IN_BREAKABLE_GRAPH() or IN_PIECEWISE_GRAPH()


def replayed_batch() -> ForwardBatch:
    return GRAPH_CONTEXT().forward_batch

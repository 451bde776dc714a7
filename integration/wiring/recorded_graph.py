"""A prefill graph that needs no GPU, and the way into the break that V4's layers make in one."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor import forward_context
from sglang.srt.model_executor.runner_backend_utils import (
    breakable_cuda_graph,
    tc_piecewise_cuda_graph,
)
from sglang.srt.models import deepseek_v4 as stock_model
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the tensors that they had in its capture.

    So a replay runs no Python but the breaks, and does not see a tensor that was rebound.
    """

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = partial(operator, *args, **kwargs or {})
        result = call()
        assert torch.is_tensor(result), f"a graph cannot capture {operator}"
        is_in_place = operator.is_view or operator._schema.is_mutable
        self.steps.append(call if is_in_place else lambda: result.copy_(call()))
        return result

    def replay(self):
        for step in self.steps:
            step()


def eager_on_recorded_graph(enable):
    """Stand in for SGLang's decorator of graph breaks."""

    def call(function, *args):
        graph = _get_current_dispatch_mode()
        return graph.steps.append(partial(function, *args)) if graph else function(*args)

    return lambda function: partial(call, function)


@contextlib.contextmanager
def in_prefill_graph(backend, batch):
    """Tell a layer what SGLang tells it while a prefill graph is captured or replayed."""
    context = SimpleNamespace(
        forward_batch=batch, attention_layers=list(backend.model_runner.model)
    )
    with contextlib.ExitStack() as stack:
        for module, name, answer in (
            (forward_context, "get_attn_backend", backend),
            (tc_piecewise_cuda_graph, "get_tc_piecewise_forward_context", context),
        ):
            for owner in (module, stock_model):
                stack.enter_context(patch.object(owner, name, lambda answer=answer: answer))
        stack.enter_context(breakable_cuda_graph.enable_breakable_cuda_graph())
        yield


def attend_in_break(backend, batch, q, out, layer_id, ratio, sinks):
    """Call attention as a layer does in a prefill graph."""
    with in_prefill_graph(backend, batch):
        stock_model.bcg_deepseek_v4_attention_with_output(q, q, out, layer_id, ratio, sinks, False)

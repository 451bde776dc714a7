"""SGLang's DSA backends without a server, driven as its graph runners drive them."""

import inspect

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.entry import install
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock.batches import graph_batch


def draft_factory(runner, steps):
    if "server_args" in inspect.signature(DraftBackendFactory).parameters:
        return DraftBackendFactory(runner.server_args, runner, 1, steps)
    return DraftBackendFactory(runner, 1, steps)


def create_backends(runner, steps, selected):
    """Create a server's backends through SGLang's factories, by the mode of their graphs."""
    install()
    SELECTED.put(runner.server_args, selected)
    target = ATTENTION_BACKENDS["dsa"](runner)
    if not steps:
        return {Mode.DECODE: target}
    factory = draft_factory(runner, steps)
    draft = {Mode.DECODE: factory.create_decode_backend()} if steps > 1 else {}
    return draft | {
        Mode.TARGET_VERIFY: target,
        Mode.DRAFT_EXTEND: factory.create_draft_extend_backend(),
    }


def capture(runner, backends, batch_sizes):
    """Take the backends through graph capture, as SGLang's graph runners do."""
    for mode, backend in backends.items():
        width = 1 if mode is Mode.DECODE else backend.speculative_num_draft_tokens
        backend.init_cuda_graph_state(max(batch_sizes), max(batch_sizes) * width)
        for size in sorted(batch_sizes, reverse=True):
            ones = torch.ones(size, dtype=torch.int64, device=runner.device)
            backend.init_forward_metadata_out_graph(graph_batch(mode, ones, ones - 1), True)

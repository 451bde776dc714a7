"""A second SGLang plugin, loaded by the live tests into stock and plugin servers alike.

It counts graph replays and compiles by itself, and takes the run-to-run variation out of top-k.
PROBE_FAULT plants a fault: "page" corrupts one page-table entry, "bias" mislays V4's bias.
"""

import functools
import os

import torch
import triton

from nsa_plugin.serving.hooks import around

ATTENTION = "sglang.srt.layers.attention"
FAULT = os.environ.get("PROBE_FAULT")
COUNTS = {"replays": 0, "compiles": []}


def install():
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    for name in ("dsa", "dsv4"):
        ATTENTION_BACKENDS[name] = functools.partial(create, ATTENTION_BACKENDS[name])


def create(factory, runner):
    backend = factory(runner)
    if not runner.is_draft_worker:
        around("torch.cuda.CUDAGraph.replay", functools.partial(replay, backend))
        around("sglang.srt.managers.scheduler.Scheduler.get_internal_state", report)
        around(f"{ATTENTION}.dsa.dsa_topk_backend.DSATopKBackend.topk_transform", stable_topk)
        around(f"{ATTENTION}.dsv4.indexer.C4IndexerBackendMixin.forward_c4_indexer", sorted_v4_topk)
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: COUNTS["compiles"].append(
            f"{fn.module}.{fn.name}"
        )
        if FAULT == "bias":
            around("nsa_plugin.serving.v4.compress_into_cache", with_checkpoint_bias)
    return backend


def replay(backend, original, graph):
    COUNTS["replays"] += 1
    if FAULT == "page":
        table = backend.forward_metadata.real_page_table
        table[0, 1] = table[0, 0]
    original(graph)


def report(original, *args):
    reply = original(*args)
    torch.cuda.synchronize()
    reply.internal_state["probe"] = COUNTS | {"allocated": torch.cuda.memory_allocated()}
    return reply


def sort_full_rows(indices):
    """Rows under top-k, which end in -1, come in a fixed order already and are left alone."""
    return torch.where(indices[:, -1:] >= 0, indices.sort(dim=-1).values, indices)


def stable_topk(original, self, logits, **kwargs):
    """Break ties by position, which the scores' last bits give way to, and sort the result."""
    position = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) % 4096
    logits.view(torch.int32).bitwise_and_(-4096).bitwise_or_(position)
    return sort_full_rows(original(self, logits, **kwargs))


def sorted_v4_topk(original, self, *args, **kwargs):
    original(self, *args, **kwargs)
    indices = self.forward_metadata.core_metadata.c4_sparse_page_indices
    if indices is not None:
        indices.copy_(sort_full_rows(indices))


def with_checkpoint_bias(original, kv_score, state, groups, writes, ape, *args, **kwargs):
    from nsa_plugin.reference.compress import bias_as_stored

    original(kv_score, state, groups, writes, bias_as_stored(ape), *args, **kwargs)

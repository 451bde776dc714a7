"""A second SGLang plugin, loaded by the live tests into stock and plugin servers alike.

It counts graph replays and compiles by itself, and takes the run-to-run variation out of top-k.
PROBE_FAULT plants a fault: "page" corrupts one page-table entry, "bias" mislays V4's bias,
"selection" spoils one entry of each row that our attention kernels get, and "settings" turns the
fast path off on rank 1. "one rank" is "selection" on rank 1 alone.
PROBE_BESIDE_STOCK also runs each V4 compressor call through stock, and compares the caches.
PROBE_STREAMS counts the layers of captured graphs whose top-k ran on another stream than attention.
PROBE_JUDGE judges V4.1's selections: see `v41_selections`.
PROBE_SWITCHES names a file of words that a test rewrites between requests: see `switches`.
PROBE_BLOCK_SPARSE is for MiniMax and Qwen, whose switches are those of `block_sparse_faults`.
PROBE_GATED is for Hy4 and GigaChat4, and adds the switches of `gated_faults`.
"""

import functools
import itertools
import os
import pkgutil
from pathlib import Path

import attention_faults
import batch_log
import block_sparse_faults
import gated_faults
import metadata_fault
import torch
import triton
import v41_selections

ATTENTION = "sglang.srt.layers.attention"
V4_BACKEND = "nsa_plugin.serving.v4.backend.PluginV4Backend"
DSA = "nsa_plugin.serving.dsa"
GROUP = "nsa_plugin.serving.ranks.group.Group"
FAULT = os.environ.get("PROBE_FAULT")
COUNTS = {"replays": 0, "compiles": [], "forked": 0, "in line": 0}
CACHE_BYTES = {}
SELECTING_STREAMS = []
EXCHANGES = itertools.count()
"""Split attention exchanges its queries, and then its results."""


def install():
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    for name in ("dsa", "dsv4"):
        ATTENTION_BACKENDS[name] = functools.partial(create, ATTENTION_BACKENDS[name])
    if os.environ.get("PROBE_BLOCK_SPARSE"):
        for name in ("triton", "fa3", "flashinfer"):
            ATTENTION_BACKENDS[name] = functools.partial(create_dense, ATTENTION_BACKENDS[name])
    if FAULT == "settings":
        around("nsa_plugin.settings._demanded_switches", off_on_rank_1)


def off_on_rank_1(original):
    is_rank_1 = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
    return frozenset() if is_rank_1 else original()


def around(path, hook):
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))
    setattr(owner, name, wrapper)


def watch(backend):
    around("torch.cuda.CUDAGraph.replay", functools.partial(replay, backend))
    around("sglang.srt.managers.scheduler.Scheduler.get_internal_state", report)
    batch_log.plant(around)


def create_dense(factory, runner):
    """SGLang builds a block-sparse model's own backend after this one."""
    backend = factory(runner)
    if not runner.is_draft_worker:
        watch(backend)
        block_sparse_faults.plant(around, switches)
    return backend


def create(factory, runner):
    backend = factory(runner)
    if not runner.is_draft_worker:
        watch(backend)
        around(f"{ATTENTION}.dsa.dsa_topk_backend.DSATopKBackend.topk_transform", stable_topk)
        around(f"{ATTENTION}.dsv4.indexer.C4IndexerBackendMixin.forward_c4_indexer", sorted_v4_topk)
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: COUNTS["compiles"].append(
            f"{fn.module}.{fn.name}"
        )
        around("cuda.bindings.nvrtc.nvrtcCompileProgram", count_nvrtc)
        if FAULT == "window":
            metadata_fault.plant(around, switches)
        if FAULT == "bias":
            around("nsa_plugin.serving.v4.compressor.compress_into_cache", with_checkpoint_bias)
        if FAULT == "selection" or (FAULT == "one rank" and torch.distributed.get_rank() == 1):
            around(f"{DSA}.attention.gathered.sparse_mla_attention", with_one_wrong_slot)
            around(f"{DSA}.attention.masked.masked_attention", with_one_wrong_bit)
        if os.environ.get("PROBE_STREAMS"):
            around("nsa_plugin.serving.selection.topk.select_topk", note_stream)
            around(f"{DSA}.attention.gathered.sparse_mla_attention", compare_stream)
            around(f"{DSA}.attention.parts.attend_in_parts", compare_stream)
        if os.environ.get("PROBE_BESIDE_STOCK"):
            around(f"{V4_BACKEND}._forward_compress_all_in_one", beside_stock)
        if os.environ.get("PROBE_JUDGE"):
            v41_selections.plant(around, switches)
        if os.environ.get("PROBE_GATED"):
            gated_faults.plant(around, switches)
        if os.environ.get("PROBE_SWITCHES"):
            around(f"{DSA}.costs.splitting_scores_wins", scores_are_split)
            around(f"{DSA}.costs.fastest_attention", switched_attention)
            around(f"{DSA}.route._waits_for_host", lambda *_: False)  # so short batches can split
            around("nsa_plugin.serving.v4.costs.splitting_scores_wins", scores_are_split)
            for op in ("window_sparse_attention", "window_prefill_attention"):
                around(f"nsa_plugin.serving.v4.attention.{op}", with_a_wrong_slot_or_sink)
            attention_faults.plant(around, switches)
            around(f"{GROUP}.all_gather", with_rows_swapped)
            around(f"{GROUP}.all_to_all", with_rows_swapped)
    return backend


def switches():
    """Ranks that share a GPU have so slow a link that they would never split of their own accord.

    "scores" splits the indexer. "gathered", "masked" or "split" chooses attention's form. "swap"
    misplaces a row in every collective of ours. "slot" and "sink" spoil V4's attention.
    """
    return Path(os.environ["PROBE_SWITCHES"]).read_text().split()


def scores_are_split(*_):
    return "scores" in switches()


def switched_attention(original, batch, shape, ranks, others):
    from nsa_plugin.serving.dsa.costs import Attention

    others = [form for form in others if form is Attention.SPLIT or batch.needs_scores]
    chosen = [form for form in (Attention.GATHERED, *others) if form.value in switches()]
    return chosen[0] if chosen else original(batch, shape, ranks, set(others) - {Attention.SPLIT})


def with_a_wrong_slot_or_sink(original, q, window, compressed, sinks, scale, **options):
    if "slot" in switches():
        window = window._replace(slots=window.slots.clone())
        window.slots[:, 1] = window.slots[:, 0]
    if "sink" in switches():
        sinks = sinks.clone()
        sinks[0] += 6
    return original(q, window, compressed, sinks, scale, **options)


def with_rows_swapped(original, group, received, sent):
    """The last rank's last row takes the place of the one before it."""
    original(group, received, sent)
    if "swap" in switches():
        rows = received[-1] if original.__name__ == "all_to_all" else received
        is_result = original.__name__ == "all_gather" or next(EXCHANGES) % 2
        if is_result:  # not the queries, which have heads before rows
            rows[-2] = rows[-1]


def replay(backend, original, graph):
    COUNTS["replays"] += 1
    if FAULT == "page":
        table = backend.forward_metadata.real_page_table
        table[0, 1] = table[0, 0]
    original(graph)


def count_nvrtc(original, *args):
    COUNTS["compiles"].append("nsa_plugin, through NVRTC")
    return original(*args)


def note_stream(original, *args, **kwargs):
    if torch.cuda.is_current_stream_capturing():
        SELECTING_STREAMS.append(torch.cuda.current_stream())
    return original(*args, **kwargs)


def compare_stream(original, *args, **kwargs):
    if SELECTING_STREAMS:
        is_same = SELECTING_STREAMS.pop() == torch.cuda.current_stream()
        COUNTS["in line" if is_same else "forked"] += 1
    return original(*args, **kwargs)


def report(original, *args):
    reply = original(*args)
    torch.cuda.synchronize()
    reply.internal_state["probe"] = COUNTS | {
        "allocated": torch.cuda.memory_allocated(),
        "cache_bytes": {kind: tally.tolist() for kind, tally in CACHE_BYTES.items()},
    }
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
    from sglang.srt.runtime_context import get_exec

    original(self, *args, **kwargs)
    indices = self.forward_metadata.core_metadata.c4_sparse_page_indices
    is_deterministic = get_exec().deterministic.enable_deterministic_inference
    is_ours = is_deterministic or self.forward_metadata.indexer_metadata is None
    if indices is not None and not is_ours:
        indices.copy_(sort_full_rows(indices))


def with_checkpoint_bias(original, kv_score, state, groups, writes, ape, *args, **kwargs):
    from nsa_plugin.reference.compress import bias_as_stored

    original(kv_score, state, groups, writes, bias_as_stored(ape), *args, **kwargs)


def with_one_wrong_slot(original, q_nope, q_rope, cache, slots, *args, **kwargs):
    slots = slots.clone()
    slots[:, 1] = slots[:, 0]
    return original(q_nope, q_rope, cache, slots, *args, **kwargs)


def with_one_wrong_bit(original, q, k, v, indices, *args, **kwargs):
    indices = indices.clone()
    indices[:, 0] = -1
    return original(q, k, v, indices, *args, **kwargs)


def beside_stock(original, self, **call):
    """Tally the cache bytes that stock changes, and those where ours differ, for each kind of call.

    Page 0 is left out: padding requests race for it.
    """
    ours, before = call["kv_cache"], call["kv_cache"].clone()
    copies = {name: call[name].clone() for name in ("kv_score_buffer", "kv_cache")}
    super(type(self), self)._forward_compress_all_in_one(**call | copies)
    original(self, **call)
    counts = torch.stack([(copies["kv_cache"] != other)[1:].sum() for other in (before, ours)])
    mode = self.batch.place.mode
    kind = f"{mode}, ratio {call['compress_ratio']}, head {call['head_dim']}"
    with torch.inference_mode():
        CACHE_BYTES.setdefault(kind, torch.zeros_like(counts)).add_(counts)

"""Stock's sparse attention kernels, called as its backend calls them: with its copies and pads."""

import inspect
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention import dsa_backend

from nsa_plugin import Mode
from nsa_plugin.check.standin import model_runner
from nsa_plugin.serving.stock.batches import graph_batch

Backend = dsa_backend.DeepseekSparseAttnBackend
dequantise = (
    getattr(dsa_backend, "dequantize_k_cache_paged_dsa", None)
    or dsa_backend.dequantize_k_cache_paged
)
DEFAULTS = {
    ("decode", "bf16"): "fa3",
    ("decode", "fp8"): "flashmla_kv",
    ("prefill", "bf16"): "flashmla_sparse",
    ("prefill", "fp8"): "flashmla_kv",
}
READS_BACK = {"flashmla_sparse_q8"}
"""These check their lengths on the host, so they cannot be captured."""
SERVES_GLM_FLASH = hasattr(Backend, "_check_kpool_tail_backend")


def default(phase, kind, q_rope):
    """Without RoPE the model is GLM-5.3-Flash, whose selection FlashMLA does not take."""
    return DEFAULTS[phase, kind] if q_rope.shape[2] else "fa3"


def backend(heads, fp8):
    table = torch.zeros(2, 64, device="cuda", dtype=torch.int32)
    with model_runner(table, fp8=fp8, heads=heads) as runner:
        return Backend(runner)


def rivals(phase, q_nope, q_rope, cache, lengths, scale):
    """Return, by the name of its flag, each kernel as a function of the slots."""
    (rows, heads, _), paged = q_nope.shape, cache[:, None]
    is_fp8 = cache.dtype != torch.bfloat16
    stock = backend(heads, is_fp8)
    each_row = torch.arange(rows + 1, device="cuda", dtype=torch.int32)
    key_bounds = dsa_backend.compute_cu_seqlens(lengths)
    metadata = SimpleNamespace(
        dsa_cache_seqlens_int32=lengths,
        flashmla_metadata=stock._compute_flashmla_metadata(lengths, 1) if is_fp8 else None,
    )
    every_slot = torch.arange(len(cache), device="cuda", dtype=torch.int32)

    def joined():
        return dsa_backend.concat_mla_absorb_q_general(q_nope, q_rope)

    def on_bf16(method):
        def run(slots):
            # With an FP8 cache, stock dequantises the prefix. A fresh prompt has none.
            keys = dequantise(paged, every_slot) if is_fp8 else paged
            return getattr(stock, method)(joined(), keys, 512, slots, scale, lengths)

        return run

    def fa3(slots):
        bounds = (lengths, each_row, key_bounds)
        return stock._forward_fa3(q_rope, paged, 512, q_nope, slots, *bounds, 1, scale, 0.0, 1)

    def flashmla_kv(slots):
        takes_batch = "forward_batch" in inspect.signature(stock._forward_flashmla_kv).parameters
        batch = [graph_batch(Mode.DECODE, lengths, lengths)] * takes_batch
        layer = SimpleNamespace(tp_q_head_num=heads, head_dim=576)
        return stock._forward_flashmla_kv(
            joined(), paged, 512, scale, layer, metadata, slots, *batch
        )

    def in_fp8(slots):
        return stock._forward_flashmla_sparse_q8kv8(
            q_nope, q_rope, None, 512, slots, scale, paged, every_slot
        )

    if not q_rope.shape[2]:
        stock.dsa_index_kpool = 4  # so that it replaces the filler, as it does for that model
        return {"fa3": fa3}
    found = {"flashmla_kv": flashmla_kv} if is_fp8 else {"fa3": fa3}
    if phase == "prefill" or not is_fp8:
        found["flashmla_sparse"] = on_bf16("_forward_flashmla_sparse")
    if phase == "prefill" and hasattr(Backend, "_forward_triton_sparse_mla"):
        found["triton_sparse_mla"] = on_bf16("_forward_triton_sparse_mla")
        found["flashmla_sparse_q8"] = in_fp8  # it rounds queries and weights to FP8 too
    return found

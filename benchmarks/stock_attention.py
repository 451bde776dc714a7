"""Stock's sparse attention kernels, called as its backend calls them: with its copies and pads."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention import dsa_backend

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


def rivals(phase, q_nope, q_rope, cache, lengths, scale):
    """Return, by the name of its flag, each kernel as a function of the slots."""
    (rows, heads, _), paged = q_nope.shape, cache[:, None]
    backend = SimpleNamespace(
        flashmla_kv_num_q_heads=max(64, heads),
        real_page_size=64,
        physical_page_size=64,
        flashmla_kv_format="V32",
        kv_cache_dim=656,
        num_splits=0,
        dsa_kv_cache_store_fp8=True,
        dsa_index_topk=2048,
        dsa_index_kpool=1,
        dsa_triton_union=0,
        device_sm_major=9,
    )
    each_row = torch.arange(rows + 1, device="cuda", dtype=torch.int32)
    key_bounds = dsa_backend.compute_cu_seqlens(lengths)
    metadata = SimpleNamespace(
        dsa_cache_seqlens_int32=lengths,
        flashmla_metadata=Backend._compute_flashmla_metadata(backend, lengths, 1),
    )
    is_fp8 = cache.dtype != torch.bfloat16
    every_slot = torch.arange(len(cache), device="cuda", dtype=torch.int32)

    def joined():
        return dsa_backend.concat_mla_absorb_q_general(q_nope, q_rope)

    def on_bf16(method):
        def run(slots):
            # With an FP8 cache, stock dequantises the prefix. A fresh prompt has none.
            keys = dequantise(paged, every_slot) if is_fp8 else paged
            return getattr(Backend, method)(backend, joined(), keys, 512, slots, scale, lengths)

        return run

    def fa3(slots):
        bounds = (lengths, each_row, key_bounds)
        return Backend._forward_fa3(
            backend, q_rope, paged, 512, q_nope, slots, *bounds, 1, scale, 0.0, 1
        )

    def flashmla_kv(slots):
        layer = SimpleNamespace(tp_q_head_num=heads, head_dim=576)
        return Backend._forward_flashmla_kv(
            backend, joined(), paged, 512, scale, layer, metadata, slots
        )

    found = {"flashmla_kv": flashmla_kv} if is_fp8 else {"fa3": fa3}
    if phase == "prefill" or not is_fp8:
        found["flashmla_sparse"] = on_bf16("_forward_flashmla_sparse")
    if phase == "prefill" and hasattr(Backend, "_forward_triton_sparse_mla"):
        found["triton_sparse_mla"] = on_bf16("_forward_triton_sparse_mla")
    return found

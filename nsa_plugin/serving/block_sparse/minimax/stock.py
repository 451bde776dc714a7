"""What we need of stock's sparse backend for MiniMax-M3, and of its KV pool."""

from __future__ import annotations

from nsa_plugin.serving.block_sparse.stock import FORM
from nsa_plugin.serving.stock.seam import calls, fields, overrides, reads

_BACKEND = "sglang.srt.layers.attention.minimax_sparse.bf16_backend.MiniMaxBF16SparseAttnBackend"
POOL = "sglang.srt.mem_cache.memory_pool.MiniMaxSparseKVPool"
_FORWARD = "q, k, v, layer, forward_batch, save_kv_cache, idx_q, idx_k, idx_v, out_quant"

BACKEND_CLASS = reads(_BACKEND, "Our backend extends it.", **FORM)
SEAMS = (
    BACKEND_CLASS,
    *(
        overrides(
            f"{_BACKEND}.{name}",
            parameters,
            "A batch begins, and gets our tables in place of stock's.",
            mirrored=True,
            **FORM,
        )
        for name, parameters in (
            ("init_forward_metadata", "forward_batch"),
            ("init_forward_metadata_out_graph", "forward_batch, in_capture"),
            ("init_forward_metadata_in_graph", "forward_batch"),
        )
    ),
    *(
        overrides(
            f"{_BACKEND}.{name}",
            parameters,
            "We select MiniMax-M3's blocks, and attend to them.",
            mirrored=True,
            **FORM,
        )
        for name, parameters in (
            ("forward_extend", _FORWARD),
            ("forward_decode", f"{_FORWARD}, kwargs"),
        )
    ),
    calls(
        f"{_BACKEND}._get_layer_caches", "layer_id, disable_value", "It has a layer's KV.", **FORM
    ),
    calls(
        f"{_BACKEND}._is_sparse_kv_cached_by_fusion",
        "forward_batch, layer_id",
        "It says whether the layer has stored its keys already.",
        **FORM,
    ),
    calls(
        f"{POOL}.set_fused_kv_index_buffer",
        "layer, loc, cache_k, cache_v, cache_idx_k, cache_idx_v, k_scale, v_scale, idx_k_scale",
        "It stores a layer's new keys.",
        **FORM,
    ),
    *fields(
        _BACKEND,
        "req_to_token, kv_pool, page_size, block_size_k, topk_blocks, init_blocks, local_blocks, "
        "score_type, disable_value_layer_ids, fp8_attn_gemm, indexer_cp, "
        "speculative_num_draft_tokens",
        "They describe the model's rule and its caches.",
        **FORM,
    ),
    reads(f"{POOL}.sparse_layer_id_mapping", "It has this stage's sparse layers.", **FORM),
)

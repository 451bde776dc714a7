"""What we need of stock's backend and indexer for Qwen's sparse attention, which it calls QSA."""

from __future__ import annotations

from nsa_plugin.serving.block_sparse.stock import FORM
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.factories import DraftMethod
from nsa_plugin.serving.stock.seam import calls, fields, overrides, reads, wraps

_MODULE = "sglang.srt.layers.attention.qwen_sparse_attn_backend"
_BACKEND = f"{_MODULE}.QwenSparseAttnBackend"
_DRAFT_BACKEND = f"{_MODULE}.QwenSparseMultiStepDraftBackend"
_SHARED = f"{_MODULE}.QSAMTPSharedSparseIndices"
_INDEXER = "sglang.srt.layers.attention.qsa.qsa_indexer.QSAIndexer"
_POOL = "sglang.srt.mem_cache.qsa_kv_pool.QSATokenToKVPool"

DRAFT_FACTORIES = tuple(
    DraftMethod(
        wraps(
            f"sglang.srt.speculative.draft_utils.DraftBackendFactory._create_qwen_qsa_{name}",
            "",
            "The draft's backends are built without asking the registry.",
            **FORM,
        ),
        role,
    )
    for name, role in (("decode_backend", "draft"), ("draft_extend_backend", "draft_extend"))
)
BACKEND_CLASS = reads(_BACKEND, "Our backend extends it.", **FORM)
DRAFT_BACKEND_CLASS = reads(_DRAFT_BACKEND, "It holds a backend for each draft step.", **FORM)
SHARED_CLASS = reads(_SHARED, "It keeps the selection that draft steps reuse.", **FORM)
INDEXER_CLASS = reads(_INDEXER, "It marks a layer that selects.", **FORM)

_BEGINS = "A batch begins, and gets our tables."
_BATCH_SEAMS = (
    overrides(f"{_BACKEND}.init_forward_metadata", "forward_batch", _BEGINS, **FORM),
    *(
        overrides(f"{owner}.{name}", parameters, _BEGINS, **FORM)
        for owner in (_BACKEND, _DRAFT_BACKEND)
        for name, parameters in (
            ("init_forward_metadata_out_graph", "forward_batch, in_capture"),
            ("init_forward_metadata_in_graph", "forward_batch"),
        )
    ),
    *fields(
        f"{_MODULE}.QwenSparseAttnMetadata",
        "sequence_lengths, row_req_pool_indices",
        "Outside prefill they say whose each row is.",
        **FORM,
    ),
    *fields(
        _BACKEND,
        "req_to_token, token_to_kv_pool, forward_metadata, _kv_shard_pool, _fused_kv_pool_eligible",
        "They have the batch, and describe the caches.",
        **FORM,
    ),
    reads(f"{_DRAFT_BACKEND}.attn_backends", "It has the steps' backends.", **FORM),
)
_LAYER_SEAMS = (
    context.ATTENTION_BACKEND,
    overrides(
        f"{_INDEXER}._forward_impl",
        "hidden_states, positions, forward_batch, indexer_metadata, cp_global_rope_positions",
        "We select Qwen's blocks from its pooled keys in place, and pass on block numbers.",
        mirrored=True,
        **FORM,
    ),
    calls(
        f"{_INDEXER}.project_qk",
        "hidden_states, positions, pool, cache_loc",
        "It gives the index queries and keys.",
        **FORM,
    ),
    calls(
        f"{_INDEXER}.update_key_state_and_compress",
        "token_k, logical_positions, rope_positions, metadata, state_slots, state_stored",
        "It pools and stores the keys of each finished block.",
        **FORM,
    ),
    calls(f"{_POOL}.get_qsa_compressed_k_buffer", "layer_id", "It has those keys.", **FORM),
    *(
        overrides(
            f"{_BACKEND}.{name}",
            "q, k, v, layer, forward_batch, save_kv_cache, topk_indices, kwargs",
            "We attend to those blocks.",
            mirrored=True,
            **FORM,
        )
        for name in ("_forward_extend", "_forward_decode")
    ),
)
_DRAFT_SEAMS = (
    overrides(
        f"{_BACKEND}.set_mtp_shared_sparse_indices",
        "state",
        "The selection that draft steps reuse is kept as blocks.",
        **FORM,
    ),
    *(
        overrides(
            f"{_SHARED}.{name}",
            parameters,
            "The selection that draft steps reuse is kept as blocks.",
            mirrored=True,
            **FORM,
        )
        for name, parameters in (
            ("capture", "topk_indices, req_pool_indices, captured_lens, layer_id"),
            ("lookup", "req_pool_indices, current_positions, layer_id"),
        )
    ),
)
SEAMS = (
    BACKEND_CLASS,
    DRAFT_BACKEND_CLASS,
    SHARED_CLASS,
    INDEXER_CLASS,
    *_BATCH_SEAMS,
    *_LAYER_SEAMS,
    *_DRAFT_SEAMS,
)

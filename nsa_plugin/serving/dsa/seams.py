"""The features that we can take from the DSA backend, and the seams in SGLang that each needs."""

from nsa_plugin.serving.compat import drafts
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.features import Feature, members

MODULE = "sglang.srt.layers.attention.dsa_backend"
BACKEND = f"{MODULE}.DeepseekSparseAttnBackend"
DRAFT_FACTORIES = {
    "draft": f"{drafts.FACTORY}._create_dsa_decode_backend",
    "draft_extend": f"{drafts.FACTORY}._create_dsa_prefill_backend",
}
NO_DECODE_GRAPHS = "no decode CUDA graph was captured"

REPLAY_METADATA = Feature(
    "fused replay metadata",
    members(
        BACKEND,
        "init_cuda_graph_state",
        "init_forward_metadata_out_graph",
        "_build_paged_mqa_schedule_2d_ctx_lens",
        "_refresh_paged_mqa_schedule_metadata",
        "_build_topk_v2_plan",
        "_compute_flashmla_metadata",
    )
    + members(
        f"{MODULE}.DSAMetadata",
        *compat.FIELD_NAMES.values(),
        "flashmla_metadata",
        "paged_mqa_ctx_lens_2d",
    )
    + members(MODULE, "DSAFlashMLAMetadata"),
)
DRAFT_METADATA = Feature(
    "the draft's replay metadata",
    (
        *DRAFT_FACTORIES.values(),
        f"{MODULE}.DeepseekSparseAttnMultiStepBackend.init_forward_metadata_out_graph",
    ),
)
SLOT_GATHERING = Feature(
    "slots gathered through the page table",
    members(BACKEND, "_get_fused_topk_page_table", "get_topk_transform_method"),
)

_INDEXER_MODULE = "sglang.srt.layers.attention.dsa.dsa_indexer"
_INDEXER = f"{_INDEXER_MODULE}.Indexer"
DECODE_SCORES = f"{_INDEXER_MODULE}.deepgemm_paged_mqa_logits_split"
INDEXER_PAUSE = f"{_INDEXER_MODULE}.bcg_dsa_indexer_prefill_split"
PREFILL_TOPK = f"{_INDEXER}._get_topk_ragged"
_LAYER = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
_GATHERING = members(BACKEND, "_forward_fa3", "set_dsa_prefill_impl")
_SELECTING = (f"{BACKEND}.get_indexer_metadata", f"{MODULE}.DSAIndexerMetadata.topk_transform")

GATHERED_DECODE = Feature("decode attention", _GATHERING)
GATHERED_PREFILL = Feature("gathered prefill attention", _GATHERING)
MASKED_PREFILL = Feature(
    "masked prefill attention",
    (
        *members(BACKEND, "_forward_standard_mha", "get_topk_transform_method"),
        "sglang.srt.environ.envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD",
        PREFILL_TOPK,
        f"{MODULE}.DSAMetadata.page_table_1_flattened",
        *members(
            _LAYER,
            "forward_absorb_core",
            "_make_mla_bmm_fusion_plan",
            "_set_mla_kv_buffer",
            "_get_mla_kv_buffer",
            "_get_mla_kv_buffer_from_fp8_for_dsa",
            "_concat_and_cast_mha_k",
        ),
    ),
)
MASKED_IN_GRAPHS = "masked attention in prefill graphs"
"""A part of `MASKED_PREFILL` that is reported by itself, since it depends on what was captured."""
FP8_STORE = Feature(
    "fused FP8 KV store",
    ("sglang.srt.mem_cache.memory_pool.MLATokenToKVPool._write_mla_kv_buffer",),
)
INDEXER_FRONT = Feature(
    "fused indexer front",
    members(
        _INDEXER,
        "_fused_q_prepare_and_store",
        "_fused_k_prepare_and_store",
        "_fused_k_weights",
        "_maybe_rotate",
        "_weights_proj_bf16_in_fp32_out",
        "_indexer_cos_sin_cache",
    ),
)
GRAPH_FRONT = Feature(
    "the indexer's front in prefill graphs",
    (
        INDEXER_PAUSE,
        PREFILL_TOPK,
        *members(_INDEXER, "_fused_q_prepare_and_store", "_should_skip_logits_computation"),
    ),
)
OVERLAP = Feature(
    "the indexer beside attention's queries",
    (f"{_LAYER}.forward_absorb_prepare",),
)
PAIRED_SCORES = Feature(
    "draft rows scored in pairs",
    (DECODE_SCORES, f"{_INDEXER_MODULE}.deepgemm_paged_mqa_logits_native"),
)
TOPK_PREFILL = Feature("exact top-k in prefill", (*_SELECTING, PREFILL_TOPK))
TOPK_DECODE = Feature("exact top-k in decode", _SELECTING)

FAST_FEATURES = (
    GATHERED_DECODE,
    GATHERED_PREFILL,
    MASKED_PREFILL,
    FP8_STORE,
    INDEXER_FRONT,
    GRAPH_FRONT,
    OVERLAP,
    PAIRED_SCORES,
    TOPK_PREFILL,
    TOPK_DECODE,
)
FEATURES = (REPLAY_METADATA, DRAFT_METADATA, SLOT_GATHERING, *FAST_FEATURES)

"""The tiny models' configurations, as their config.json has them.

Widths and layer counts are small. Everything that SGLang's attention kernels fix is full size.
"""

from __future__ import annotations

from typing import Any

from nsa_plugin.local_server import published_block_sparse as block_sparse
from nsa_plugin.local_server import published_features as published

VOCABULARY, HIDDEN, EXPERTS, EXPERT_WIDTH, HEADS = 4096, 1024, 16, 256, 64
IMAGE_TOKEN = VOCABULARY - 2
_DISTINCT_TOKENS = 1412
"""So many of the tiny tokenizer's tokens differ in more than their case and spacing."""

_COMMON: dict[str, Any] = {
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "intermediate_size": HIDDEN,
    "moe_intermediate_size": EXPERT_WIDTH,
    "moe_layer_freq": 1,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "num_attention_heads": HEADS,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "num_nextn_predict_layers": 1,
    "rope_theta": 10000,
    **published.V32_CONTEXT,
}
_V32 = _COMMON | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": HEADS,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_topk": 2048,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
}
_GLM = _V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "index_n_heads": 32,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_scaling": None,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
_INDEX_SHARING = {
    # Layers 0 and 2 select, and layers 1 and 3 reuse their selections.
    "num_hidden_layers": 4,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
    "index_share_for_mtp_iteration": True,
}
_GLM_FLASH = _GLM | {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "pad_token_id": 1,
    "num_hidden_layers": 4,  # three of linear attention, and then a sparse one
    "linear_num_heads": 8,
    "linear_lower_bound": -5.0,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    **published.POOLED_INDEX_KEYS,
    "index_share_for_mtp_iteration": True,
    "mhc": True,
    "swiglu_limit": 10.0,
    # SGLang builds a vision encoder even for text. It never runs, so it gets no weights.
    "language_model_only": True,
    "vision_config": {
        "depth": 1,
        "hidden_size": 256,
        "num_heads": 4,
        "intermediate_size": 256,
        "out_hidden_size": HIDDEN,
        "swiglu_limit": 10.0,
    },
}
_V4 = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 160000,
    "sliding_window": 128,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 128,
    "o_groups": 8,
    "index_topk": 512,
    **published.hash_layers(0),
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
}
_V41 = _V4 | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "num_hidden_layers": 5,
    "compress_ratios": [0, 2, 2, 1, 1, 0],
    # Layer 2 reuses layer 1's cache and selection. Layer 4 selects among layer 3's candidates.
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "index_n_heads": 32,
    "dspark_block_size": 5,
    "dspark_noise_token_id": VOCABULARY - 1,
    "dspark_target_layer_ids": [3, 4],
    "dspark_markov_rank": 256,
}
_GLM_53 = (
    _GLM
    | _INDEX_SHARING
    | published.GLM_QUANTISATION
    | {"first_k_dense_replace": 3, "indexer_types": ["full", "shared", "full", "shared"]}
    | {"max_position_embeddings": published.MILLION_TOKEN_CONTEXT["max_position_embeddings"]}
)
_V4_FLASH = (
    _V4 | published.V4_QUANTISATION | published.MILLION_TOKEN_CONTEXT | published.hash_layers(2)
)
_V4_PRO = _V4_FLASH | {
    "num_attention_heads": 128,
    "o_groups": 16,
    "index_topk": 1024,
    "compress_ratios": [128, 4, 128, 0],
}
_V41_FLASH = published.nested(
    _V41
    | published.V41_QUANTISATION
    | published.MILLION_TOKEN_CONTEXT
    | published.engram(layer_ids=(1, 2), rows=1000, distinct_tokens=_DISTINCT_TOKENS)
    | published.vision_tower(layers=1, image_token_id=IMAGE_TOKEN)
    | {"rms_norm_eps": 1e-20}
)
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
_MINIMAX_SIZES = _TOKENS | {
    "hidden_size": HIDDEN,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "intermediate_size": EXPERT_WIDTH,
    "shared_intermediate_size": EXPERT_WIDTH,
    "dense_intermediate_size": HIDDEN,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
_QWEN_SIZES = _TOKENS | {
    "hidden_size": 2048,  # Qwen4's, since SGLang compiles kernels for each width
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": EXPERT_WIDTH,
    "ple_embed_dim": 512,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 2,
}
_BLOCK_SPARSE = {
    "minimax-m3": block_sparse.MINIMAX_M3
    | _MINIMAX_SIZES
    | block_sparse.minimax_layers(3, dense_mlps=1, dense_attentions=1, index_heads=2),
    "minimax-m3.1": block_sparse.MINIMAX_M31
    | _MINIMAX_SIZES
    | block_sparse.minimax_layers(2, dense_mlps=1, dense_attentions=0, index_heads=2),
    "qwen3.8-flash-next": block_sparse.QWEN_FLASH_NEXT | _QWEN_SIZES | block_sparse.qwen_layers(4),
    "qwen4": block_sparse.QWEN4_INFERRED
    | _QWEN_SIZES
    | block_sparse.qwen_layers(4, interval=2)  # so that two layers are sparse
    | {"ple_layer_ids": [3], "index_share_for_mtp_iteration": False},  # its draft always selects
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _V32,
    "glm": _GLM,
    "glm-shared": _GLM | _INDEX_SHARING,
    "glm-flash": _GLM_FLASH,
    "v4": _V4,
    "v4.1": _V41,
    "glm-5.3": _GLM_53,
    "v4-flash": _V4_FLASH,
    "v4-pro": _V4_PRO,
    "v4.1-flash": _V41_FLASH,
    **{name: block_sparse.nested_for_text(config) for name, config in _BLOCK_SPARSE.items()},
}
"""The first six have bf16 weights and little besides their attention. The next four have the
features and the formats of the published checkpoints. MiniMax and Qwen have the published language
models' features, in bf16, and need SGLang 1.0.1. SGLang 0.5.17 has neither GLM-5.3-Flash nor V4.1.
"""

"""The block-sparse models' configs at full size, flat. Both `bench` and `tiny-model` start here."""

from __future__ import annotations

from nsa_plugin.local_server.published_features import Config

MINIMAX_TYPE = "minimax_m3_vl"
QWEN_TYPES = ("qwen4_exp", "qwen4_moe", "qwen4")
"""The first is Qwen3.8-Flash-Next's. Under the others, SGLang rounds K and V through FP4."""


def minimax_layers(depth: int, dense_mlps: int, dense_attentions: int, index_heads: int) -> Config:
    """Return MiniMax's fields that have an entry for each layer. The dense layers come first."""
    is_sparse = [int(layer >= dense_attentions) for layer in range(depth)]
    return {
        "num_hidden_layers": depth,
        "moe_layer_freq": [int(layer >= dense_mlps) for layer in range(depth)],
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_index_dim": 128,
            "sparse_num_index_heads": index_heads,
            "sparse_topk_blocks": 16,
            "sparse_block_size": 128,
            "sparse_score_type": "max",
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_attention_freq": is_sparse,
            "sparse_disable_index_value": is_sparse,
        },
    }


def qwen_layers(depth: int, interval: int = 4) -> Config:
    """Return Qwen's pattern of layers. Those that it calls full have the sparse attention."""
    group = ["linear_attention"] * (interval - 1) + ["full_attention"]
    return {
        "num_hidden_layers": depth,
        "full_attention_interval": interval,
        "layer_types": group * (depth // interval),
    }


MINIMAX_M3: Config = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "model_type": MINIMAX_TYPE,
    "torch_dtype": "bfloat16",
    "vocab_size": 200064,
    "tie_word_embeddings": False,
    "max_position_embeddings": 1048576,
    "hidden_size": 6144,
    "rms_norm_eps": 1e-6,
    "use_gemma_norm": True,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "rope_theta": 5000000,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "intermediate_size": 3072,
    "shared_intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 2.0,
    **minimax_layers(60, dense_mlps=3, dense_attentions=3, index_heads=4),
}
MINIMAX_M31: Config = MINIMAX_M3 | {
    "rope_theta": 10000000,
    **minimax_layers(60, dense_mlps=3, dense_attentions=0, index_heads=4),
}
MINIMAX_M31_QUANTISATION: Config = {
    "quantization_config": {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [1, 32],
        "group_size": 16,
        "moe_quant_algo": "NVFP4",
        "moe_quant_format": "nvfp4-pack-quantized",
    }
}

QWEN_FLASH_NEXT: Config = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": "qwen4_exp",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "eos_token_id": 248044,
    "tie_word_embeddings": False,
    "max_position_embeddings": 262144,
    "hidden_size": 2560,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "hc_count": 4,
    "hc_lowrank": 320,
    **qwen_layers(48),
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    # This layer, counted from 1, looks up the hashes of each token's n-grams in a table.
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 128,
    "mtp_num_hidden_layers": 1,
}
QWEN4_INFERRED: Config = QWEN_FLASH_NEXT | {
    "architectures": ["Qwen4MoeForConditionalGeneration"],
    "model_type": "qwen4_moe",
    "hidden_size": 2048,
    **qwen_layers(40),
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "ple_embed_dim": 2048,
}
"""This is not Qwen4-35B-A3B's published config. It has Qwen3.5-35B-A3B's sizes, and is otherwise
Qwen3.8-Flash-Next."""

_SMALL_VISION: Config = {"hidden_size": 64, "intermediate_size": 64}
_MINIMAX_VISION = _SMALL_VISION | {
    "model_type": "clip_vision_model",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_channels": 3,
    "image_size": 672,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "position_embedding_type": "rope",
    "rope_mode": "3d",
    "rope_theta": 10000.0,
    "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
    "vision_segment_max_frames": 4,
}
_QWEN_VISION = _SMALL_VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}
_OUTER_FIELDS = ("architectures", "model_type", "quantization_config")
_FIELDS_OF_BOTH = ("dtype", "torch_dtype", "tie_word_embeddings")


def is_block_sparse(config: Config) -> bool:
    return config.get("model_type") in (MINIMAX_TYPE, *QWEN_TYPES)


def nested_for_text(config: Config) -> Config:
    """Return a flat config with the language model's fields under `text_config`, as published.

    SGLang then builds no vision encoder, but still reads its sizes.
    """
    inner_only = config.keys() - {*_OUTER_FIELDS, *_FIELDS_OF_BOTH}
    outer = {name: value for name, value in config.items() if name not in inner_only}
    left_out = (*_OUTER_FIELDS, "vision_config", "language_model_only")
    text = {name: value for name, value in config.items() if name not in left_out}
    vision = _QWEN_VISION if config["model_type"] in QWEN_TYPES else _MINIMAX_VISION
    return outer | {"language_model_only": True, "text_config": text, "vision_config": vision}

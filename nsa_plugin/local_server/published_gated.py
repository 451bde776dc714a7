"""Hy4's, Hy4-flash's and GigaChat4's configs at full size, flat, for `bench` and `tiny-model`.

The sizes are not read from the checkpoints' own files. They are the defaults of SGLang's config
classes, and what other projects' code and tests state of those files.
"""

from __future__ import annotations

import itertools

from nsa_plugin.local_server.published_features import (
    GLM_QUANTISATION,
    Config,
    nested,
    primes_from,
)

HY4_TYPE, HY4_FLASH_TYPE, GIGACHAT_TYPE = "hy_v4", "hy_v4_flash", "gigachat4"
SPARSE, WINDOW = "deepseek_sparse_attention", "sliding_attention"
_ENGRAM_HEADS, _LONGEST_NGRAM = 8, 3


def is_gated(config: Config) -> bool:
    return config.get("model_type") in (HY4_TYPE, HY4_FLASH_TYPE, GIGACHAT_TYPE)


def _hy4_layers(depth: int, field: str, selecting: str, other: str) -> Config:
    """Layer 0 selects, and then every fourth from layer 1. Only layer 0 has a dense MLP."""
    return {
        "num_hidden_layers": depth,
        "mlp_layer_types": ["dense"] + ["sparse"] * (depth - 1),
        field: [selecting if layer == 0 or layer % 4 == 1 else other for layer in range(depth)],
    }


def hy4_layers(depth: int) -> Config:
    """The layers that do not select reuse the last selection."""
    return _hy4_layers(depth, "indexer_types", "full", "shared")


def hy4_flash_layers(depth: int) -> Config:
    """The layers that do not select attend to a window. DFLY uses the last five that do."""
    layers = _hy4_layers(depth, "layer_types", SPARSE, WINDOW)
    lent = [layer for layer, kind in enumerate(layers["layer_types"]) if kind == SPARSE][-5:]
    return layers | {
        "dfly_num_hidden_layers": len(lent),
        "dfly_target_kv_layers": lent,
        "dfly_target_index_layer": lent,
    }


def hy4_flash_engram(layer_numbers: tuple[int, ...], rows: int) -> Config:
    """Layers count from 1. Each hash function owns a prime number of rows, from `rows` up."""
    primes = primes_from(rows)
    sizes = {
        str(layer): [
            list(itertools.islice(primes, _ENGRAM_HEADS)) for _ in range(_LONGEST_NGRAM - 1)
        ]
        for layer in layer_numbers
    }
    return {
        "engram_layer_ids": list(layer_numbers),
        "engram_layer_head_vocab_sizes": sizes,
        "engram_max_ngram_size": _LONGEST_NGRAM,
        "engram_n_head_per_ngram": _ENGRAM_HEADS,
        "engram_n_embed_per_ngram": 768,
    }


def gigachat_layers(depth: int, interval: int = 4) -> Config:
    """The last layer of each group has sparse attention, and the others linear attention."""
    sparse = list(range(interval - 1, depth, interval))
    return {"num_hidden_layers": depth, "full_attention_layers": sparse}


def _in_fp8_but(*modules: str) -> Config:
    kept = {"modules_to_not_convert": list(modules)}
    return {"quantization_config": GLM_QUANTISATION["quantization_config"] | kept}


_ALL: Config = {
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "max_position_embeddings": 1048576,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_BOTH_HY4: Config = _ALL | {
    "vocab_size": 120832,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "learnable_sink": True,
    "gated_mla": True,
    "hc_mult": 4,
}
_HY4_IN_BF16 = ("fused_qkv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "indexer", "shared_experts")
HY4: Config = _BOTH_HY4 | {
    "architectures": ["HYV4ForCausalLM"],
    "model_type": HY4_TYPE,
    **hy4_layers(78),
    **_in_fp8_but(*_HY4_IN_BF16, "layers.0", "lm_head"),
    "hidden_size": 6144,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.827,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    "num_nextn_predict_layers": 1,
}
"""Hy4-FP8's language model, under the architecture and with the MTP draft of Hy4-preview."""
HY4_FLASH: Config = _BOTH_HY4 | {
    "architectures": ["HYV4FlashForConditionalGeneration"],
    "model_type": HY4_FLASH_TYPE,
    **hy4_flash_layers(42),
    "hidden_size": 3072,
    "intermediate_size": 13824,
    "moe_intermediate_size": 1536,
    "routed_expert_hidden_size": 1536,
    "n_routed_experts": 512,
    "num_experts_per_tok": 16,
    "routed_scaling_factor": 3.998,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "swa_num_attention_heads": 64,
    "sliding_window": 512,
    "q_lora_rank": 1024,
    "index_n_heads": 16,
    "rope_parameters": {
        SPARSE: {"rope_type": "default", "rope_theta": 1e7},
        WINDOW: {"rope_type": "default", "rope_theta": 1e4},
    },
    **hy4_flash_engram((2, 12, 22, 32), rows=10_312_000),
    "engram_pad_id": 120002,
    "dfly_mask_token_id": 120009,
}
"""The checkpoint in bf16. That in FP8 has the same sizes."""
GIGACHAT: Config = _ALL | {
    "architectures": ["GigaChat4ForCausalLM"],
    "model_type": GIGACHAT_TYPE,
    **gigachat_layers(64),
    **_in_fp8_but("in_proj_ba", "lm_head"),  # inferred: that projection is narrower than a block
    "vocab_size": 128256,
    "hidden_size": 7168,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "linear_num_key_heads": 32,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_theta": 100000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 32768,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "final_logit_softcapping": 30.0,
    "num_nextn_predict_layers": 1,
}


def as_published(config: Config) -> Config:
    """Hy4-flash has its language model under `text_config`. Its vision encoder is left out."""
    if config["model_type"] != HY4_FLASH_TYPE:
        return config
    text = {name: value for name, value in config.items() if name != "language_model_only"}
    return nested(text) | {"language_model_only": True}

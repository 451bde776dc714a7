"""The published shapes of DeepSeek-V3.2 and GLM-5, and reading an operator's own config."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Config = dict[str, Any]

_BOTH: Config = {
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
_V32: Config = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "vocab_size": 129280,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_GLM: Config = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "vocab_size": 154880,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 202752,
    "rope_scaling": None,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
BUILT_IN = {"v32": _BOTH | _V32, "glm": _BOTH | _GLM}


def load_config(model: str) -> Config:
    """Return a built-in model's config, or that of a model directory or config.json."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise ValueError(
            f"there is no {path}: MODEL is {', '.join(BUILT_IN)}, a model directory or its "
            "config.json"
        )
    from transformers import PretrainedConfig

    try:
        config, _unused = PretrainedConfig.get_config_dict(path, local_files_only=True)
    except (OSError, TypeError) as error:
        raise ValueError(f"{path} is not a model config: {error.__context__ or error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model config: it holds a {type(config).__name__}")
    return config

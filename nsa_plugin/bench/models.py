"""The published shapes of DeepSeek-V3.2, GLM-5 and GLM-5.3, and reading an operator's config."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from nsa_plugin.bench import fields
from nsa_plugin.settings import expanded

Config = dict[str, Any]

_FORMAT_KEYS = (
    "moe_quant_algo",
    "routed_experts_quant_method",
    "expert_dtype",
    "quant_algo",
    "quant_method",
)
"""These name a checkpoint's quantisation. Those of the experts, most of its bytes, come first."""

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
_GLM_5_3: Config = {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "rope_theta": 8000000,
    # Layers 0, 1, 2, 6, 10 and so on select, 21 in all. The others reuse the last selection.
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_share_for_mtp_iteration": True,
}
"""What sets GLM-5.2 and 5.3 apart from GLM-5."""
BUILT_IN = {"v32": _BOTH | _V32, "glm": _BOTH | _GLM, "glm-5.3": _BOTH | _GLM | _GLM_5_3}


def default_draft_steps(model: str) -> int:
    """Return EAGLE's steps in SGLang's low-latency recipe for GLM-5.3, or else in that for V3.2."""
    return 5 if model == "glm-5.3" else 3


def model_directory(model: str) -> Path | None:
    """Return the directory that holds a model's config.json, unless it is built in."""
    path = expanded(model)
    if model in BUILT_IN or not (path.is_dir() or path.name == "config.json"):
        return None
    return (path if path.is_dir() else path.parent).absolute()


def has_weights(directory: Path) -> bool:
    return any(directory.glob("*.safetensors")) or any(directory.glob("pytorch_model*.bin"))


def for_random_weights(config: Config, directory: Path | None) -> tuple[Config, str | None]:
    """Return a config whose weights bench can make, and the quantisation that FP8 replaced."""
    quantisation = _quantisation(config, directory)
    if not quantisation:
        return config, None
    named = [str(quantisation[key]) for key in _FORMAT_KEYS if quantisation.get(key)]
    foreign = next((name for name in named if name.lower() != "fp8"), None)
    is_native = quantisation.get("quant_method") == "fp8" and "quantization_config" in config
    if is_native and not foreign:
        return config, None
    kept = {name: value for name, value in config.items() if name != "compression_config"}
    replaced = foreign or ("another FP8 layout" if named else "a format with no name")
    return kept | {"quantization_config": _BOTH["quantization_config"]}, replaced


def _quantisation(config: Config, directory: Path | None) -> Config:
    """Look where SGLang does: in the config, and then in the file that ModelOpt writes."""
    for name in ("quantization_config", "compression_config"):
        if quantisation := fields.optional_object(config, name):
            return quantisation
    if directory is None or not (path := directory / "hf_quant_config.json").is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes())["quantization"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f'{path} has no "quantization" that can be read: {error}') from error


def load_config(model: str) -> Config:
    """Return a built-in model's config, or that of a model directory or config.json."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    path = expanded(model)
    path = path / "config.json" if path.is_dir() else path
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

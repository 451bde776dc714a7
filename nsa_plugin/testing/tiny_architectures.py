"""The tiny models' configurations and tensor shapes.

Widths and layer counts are small. Everything that SGLang's attention kernels fix is full size.
"""

from __future__ import annotations

from typing import Any

Shapes = dict[str, tuple[int, ...]]

VOCABULARY, HIDDEN, EXPERTS, EXPERT_WIDTH, HEADS = 4096, 1024, 16, 256, 64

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
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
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
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _V32,
    "glm": _GLM,
    "glm-shared": _GLM | _INDEX_SHARING,
    "v4": _COMMON
    | {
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
        "num_hash_layers": 0,
        "n_hash_layers": 0,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 10.0,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
    },
}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp(width: int) -> Shapes:
    return _weights(gate_proj=(width, HIDDEN), up_proj=(width, HIDDEN), down_proj=(HIDDEN, width))


def _experts(width: int) -> Shapes:
    shapes: Shapes = {"gate.weight": (EXPERTS, HIDDEN), "gate.e_score_correction_bias": (EXPERTS,)}
    for name in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
        shapes |= _under(name, _mlp(width))
    return shapes


def _latent_attention(config: dict[str, Any]) -> Shapes:
    rank, plain, value = config["q_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"]
    heads = config["num_attention_heads"]
    indexer = _weights(
        wq_b=(config["index_n_heads"] * 128, rank),
        wk=(128, HIDDEN),
        k_norm=(128,),
        weights_proj=(config["index_n_heads"], HIDDEN),
    )
    return _under("indexer", indexer | {"k_norm.bias": (128,)}) | _weights(
        q_a_proj=(rank, HIDDEN),
        q_a_layernorm=(rank,),
        q_b_proj=(heads * (plain + 64), rank),
        kv_a_proj_with_mqa=(512 + 64, HIDDEN),
        kv_a_layernorm=(512,),
        kv_b_proj=(heads * (plain + value), 512),
        o_proj=(HIDDEN, heads * value),
    )


def _compressor(ratio: int, head: int) -> Shapes:
    width = head * (2 if ratio == 4 else 1)
    shapes = _weights(wkv=(width, HIDDEN), wgate=(width, HIDDEN), norm=(head,))
    return _under("compressor", shapes | {"ape": (ratio, width)})


def _compressed_attention(config: dict[str, Any], ratio: int) -> Shapes:
    rank, low = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    shapes = {"attn_sink": (HEADS,)} | _weights(
        wq_a=(rank, HIDDEN),
        q_norm=(rank,),
        wq_b=(HEADS * 512, rank),
        wkv=(512, HIDDEN),
        kv_norm=(512,),
        wo_a=(low, HEADS * 512 // config["o_groups"]),
        wo_b=(HIDDEN, low),
    )
    if ratio:
        shapes |= _compressor(ratio, 512)
    if ratio == 4:
        indexer = _weights(wq_b=(64 * 128, rank), weights_proj=(64, HIDDEN))
        shapes |= _under("indexer", indexer | _compressor(4, 128))
    return shapes


def _mixer(name: str, outputs: int, scales: int) -> Shapes:
    """V4's hyper-connections, which mix four residual streams."""
    shapes: Shapes = {"fn": (outputs, 4 * HIDDEN), "base": (outputs,), "scale": (scales,)}
    return {f"hc_{name}_{part}": shape for part, shape in shapes.items()}


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    """Return every tensor of the checkpoint. The last layer is the MTP layer."""
    is_v4, last = "compress_ratios" in config, config["num_hidden_layers"]
    shapes = _weights(lm_head=(VOCABULARY, HIDDEN))
    shapes |= _under("model", _weights(embed_tokens=(VOCABULARY, HIDDEN), norm=(HIDDEN,)))
    draft = _weights(enorm=(HIDDEN,), hnorm=(HIDDEN,)) | {"shared_head.norm.weight": (HIDDEN,)}
    if is_v4:
        shapes |= _under("model", _mixer("head", 4, 1))
        draft |= _weights(e_proj=(HIDDEN, HIDDEN), h_proj=(HIDDEN, HIDDEN)) | _mixer("head", 4, 1)
    else:
        draft |= _weights(eh_proj=(HIDDEN, 2 * HIDDEN))
    for index in range(last + 1):
        layer = _weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
        if is_v4:
            layer |= _mixer("attn", 24, 3) | _mixer("ffn", 24, 3)
            attention = _compressed_attention(config, config["compress_ratios"][index])
        else:
            attention = _latent_attention(config)
        dense = index < config.get("first_k_dense_replace", 0)
        mlp = _mlp(HIDDEN) if dense else _experts(config["moe_intermediate_size"])
        layer |= _under("self_attn", attention) | _under("mlp", mlp)
        shapes |= _under(f"model.layers.{index}", layer | (draft if index == last else {}))
    return shapes

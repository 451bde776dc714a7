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
_GLM_FLASH = _GLM | {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "pad_token_id": 1,
    "num_hidden_layers": 4,  # three of linear attention, and then a sparse one
    "linear_num_heads": 8,
    "linear_lower_bound": -5.0,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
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
    "num_hash_layers": 0,
    "n_hash_layers": 0,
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
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _V32,
    "glm": _GLM,
    "glm-shared": _GLM | _INDEX_SHARING,
    "glm-flash": _GLM_FLASH,
    "v4": _V4,
    "v4.1": _V41,
}
"""SGLang 0.5.17 has neither GLM-5.3-Flash nor V4.1."""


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
    heads, rope = config["num_attention_heads"], config["qk_rope_head_dim"]
    indexer = _weights(
        wq_b=(config["index_n_heads"] * 128, rank),
        wk=(128, HIDDEN),
        k_norm=(128,),
        weights_proj=(config["index_n_heads"], HIDDEN),
    )
    if pool := config.get("index_kpool"):
        indexer["index_kpool_compress_ape"] = (pool, 128)
        indexer["index_kpool_compress_gate"] = (128, HIDDEN)
    return _under("indexer", indexer | {"k_norm.bias": (128,)}) | _weights(
        q_a_proj=(rank, HIDDEN),
        q_a_layernorm=(rank,),
        q_b_proj=(heads * (plain + rope), rank),
        kv_a_proj_with_mqa=(512 + rope, HIDDEN),
        kv_a_layernorm=(512,),
        kv_b_proj=(heads * (plain + value), 512),
        o_proj=(HIDDEN, heads * value),
    )


def _linear_attention(config: dict[str, Any]) -> Shapes:
    heads = config["linear_num_heads"]
    width = heads * 128
    shapes: Shapes = {"A_log": (1, 1, heads, 1), "dt_bias": (width,)}
    for name in "qkv":
        shapes[f"{name}_proj.weight"] = (width, HIDDEN)
        shapes[f"{name}_conv1d.weight"] = (width, 1, 4)
    for gate in "fg":
        shapes[f"{gate}_a_proj.weight"] = (128, HIDDEN)
        shapes[f"{gate}_b_proj.weight"] = (width, 128)
    return shapes | _weights(b_proj=(heads, HIDDEN), o_norm=(128,), o_proj=(HIDDEN, width))


def _compressor(ratio: int, head: int) -> Shapes:
    width = head * (2 if ratio == 4 else 1)
    shapes = _weights(wkv=(width, HIDDEN), wgate=(width, HIDDEN), norm=(head,))
    return _under("compressor", shapes | {"ape": (ratio, width)})


def _window_attention(config: dict[str, Any]) -> Shapes:
    rank, low = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    heads = config["num_attention_heads"]
    return {"attn_sink": (heads,)} | _weights(
        wq_a=(rank, HIDDEN),
        q_norm=(rank,),
        wq_b=(heads * 512, rank),
        wkv=(512, HIDDEN),
        kv_norm=(512,),
        wo_a=(low, heads * 512 // config["o_groups"]),
        wo_b=(HIDDEN, low),
    )


def _compressed_attention(config: dict[str, Any], ratio: int) -> Shapes:
    rank, shapes = config["q_lora_rank"], _window_attention(config)
    if ratio:
        shapes |= _compressor(ratio, 512)
    if ratio == 4:
        indexer = _weights(wq_b=(64 * 128, rank), weights_proj=(64, HIDDEN))
        shapes |= _under("indexer", indexer | _compressor(4, 128))
    return shapes


def _sharing_attention(config: dict[str, Any], index: int) -> Shapes:
    """In V4.1 only some layers compress, and only some select."""
    shapes, heads = _window_attention(config), config["index_n_heads"]
    if index in config["kv_source_layer_ids"]:
        shapes |= _under("compressor", _weights(wkv=(512, HIDDEN), norm=(512,)))
        shapes |= _under("indexer", _weights(wk=(128, 512), k_norm=(128,)))
        if config["compress_ratios"][index] > 1:
            shapes["compressor.wgate.weight"] = (512, HIDDEN)
    if index in config["index_source_layer_ids"]:
        query = _weights(wq_b=(heads * 128, config["q_lora_rank"]), weights_proj=(heads, HIDDEN))
        shapes |= _under("indexer", query)
    return shapes


def _mixer(name: str, outputs: int, scales: int) -> Shapes:
    """V4's hyper-connections, which mix four residual streams."""
    shapes: Shapes = {"fn": (outputs, 4 * HIDDEN), "base": (outputs,), "scale": (scales,)}
    return {f"hc_{name}_{part}": shape for part, shape in shapes.items()}


def _layer_mixers() -> Shapes:
    return _mixer("attn", 24, 3) | _mixer("ffn", 24, 3)


def _layer(config: dict[str, Any], index: int) -> Shapes:
    """The layer after the model's last is the MTP layer."""
    kind, is_draft = config["model_type"], index == config["num_hidden_layers"]
    shapes = _weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    if "compress_ratios" in config or (config.get("mhc") and not is_draft):
        shapes |= _layer_mixers()
    if kind == "deepseek_v41":
        attention = _sharing_attention(config, index)
    elif kind == "deepseek_v4":
        attention = _compressed_attention(config, config["compress_ratios"][index])
    elif kind == "glm5_next" and index % 4 != 3 and not is_draft:
        attention = _linear_attention(config)
    else:
        attention = _latent_attention(config)
    dense = index < config.get("first_k_dense_replace", 0)
    mlp = _mlp(HIDDEN) if dense else _experts(config["moe_intermediate_size"])
    return shapes | _under("self_attn", attention) | _under("mlp", mlp)


def _mtp_draft(config: dict[str, Any]) -> Shapes:
    index = config["num_hidden_layers"]
    shapes = _layer(config, index) | _weights(enorm=(HIDDEN,), hnorm=(HIDDEN,))
    shapes["shared_head.norm.weight"] = (HIDDEN,)
    if config["model_type"] == "deepseek_v4":
        shapes |= _weights(e_proj=(HIDDEN, HIDDEN), h_proj=(HIDDEN, HIDDEN)) | _mixer("head", 4, 1)
    else:
        shapes |= _weights(eh_proj=(HIDDEN, 2 * HIDDEN))
    return _under(f"model.layers.{index}", shapes)


def _dspark_draft(config: dict[str, Any]) -> Shapes:
    """DSPARK has a stage for each layer that it reads. SGLang takes only DeepSeek's names here."""
    stages, rank = len(config["dspark_target_layer_ids"]), config["dspark_markov_rank"]
    stage = _weights(attn_norm=(HIDDEN,), ffn_norm=(HIDDEN,)) | _layer_mixers()
    stage |= _under("attn", _window_attention(config))
    stage |= _under("ffn", _experts(config["moe_intermediate_size"]))
    first = _weights(main_proj=(HIDDEN, stages * HIDDEN), main_norm=(HIDDEN,))
    markov = _weights(markov_w1=(VOCABULARY, rank), markov_w2=(VOCABULARY, rank))
    last = _weights(norm=(HIDDEN,)) | _under("markov_head", markov)
    last["confidence_head.proj.weight"] = (1, HIDDEN + rank)
    shapes = _under("mtp.0", first) | _under(f"mtp.{stages - 1}", last)
    for index in range(stages):
        shapes |= _under(f"mtp.{index}", stage)
    return shapes


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    """Return every tensor of the checkpoint, its draft's included."""
    shapes = _weights(lm_head=(VOCABULARY, HIDDEN))
    shapes |= _under("model", _weights(embed_tokens=(VOCABULARY, HIDDEN), norm=(HIDDEN,)))
    if config["model_type"] == "deepseek_v4":
        shapes |= _under("model", _mixer("head", 4, 1))
    for index in range(config["num_hidden_layers"]):
        shapes |= _under(f"model.layers.{index}", _layer(config, index))
    return shapes | (_dspark_draft(config) if "dspark_block_size" in config else _mtp_draft(config))

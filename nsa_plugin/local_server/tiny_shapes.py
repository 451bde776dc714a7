"""The names and shapes of a tiny DeepSeek's or GLM's tensors, before any quantisation."""

from __future__ import annotations

from typing import Any

from nsa_plugin.local_server.tiny_architectures import EXPERTS, HIDDEN, VOCABULARY

Shapes = dict[str, tuple[int, ...]]


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def gated_mlp(width: int, hidden: int = HIDDEN) -> Shapes:
    return weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def _experts(width: int) -> Shapes:
    shapes: Shapes = {"gate.weight": (EXPERTS, HIDDEN), "gate.e_score_correction_bias": (EXPERTS,)}
    for name in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
        shapes |= under(name, gated_mlp(width))
    return shapes


def _latent_attention(config: dict[str, Any], index: int) -> Shapes:
    rank, plain, value = config["q_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"]
    heads, rope = config["num_attention_heads"], config["qk_rope_head_dim"]
    indexer = weights(
        wq_b=(config["index_n_heads"] * 128, rank),
        wk=(128, HIDDEN),
        k_norm=(128,),
        weights_proj=(config["index_n_heads"], HIDDEN),
    )
    if pool := config.get("index_kpool"):
        indexer["index_kpool_compress_ape"] = (pool, 128)
        indexer["index_kpool_compress_gate"] = (128, HIDDEN)
    indexer["k_norm.bias"] = (128,)
    only_reuses = dict(enumerate(config.get("indexer_types", ()))).get(index) == "shared"
    return under("indexer", {} if only_reuses else indexer) | weights(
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
    return shapes | weights(b_proj=(heads, HIDDEN), o_norm=(128,), o_proj=(HIDDEN, width))


def _compressor(ratio: int, head: int) -> Shapes:
    width = head * (2 if ratio == 4 else 1)
    shapes = weights(wkv=(width, HIDDEN), wgate=(width, HIDDEN), norm=(head,))
    return under("compressor", shapes | {"ape": (ratio, width)})


def _window_attention(config: dict[str, Any]) -> Shapes:
    rank, low = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    heads = config["num_attention_heads"]
    return {"attn_sink": (heads,)} | weights(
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
        indexer = weights(wq_b=(64 * 128, rank), weights_proj=(64, HIDDEN))
        shapes |= under("indexer", indexer | _compressor(4, 128))
    return shapes


def _sharing_attention(config: dict[str, Any], index: int) -> Shapes:
    """In V4.1 only some layers compress, and only some select."""
    shapes, heads = _window_attention(config), config["index_n_heads"]
    if index in config["kv_source_layer_ids"]:
        shapes |= under("compressor", weights(wkv=(512, HIDDEN), norm=(512,)))
        shapes |= under("indexer", weights(wk=(128, 512), k_norm=(128,)))
        if config["compress_ratios"][index] > 1:
            shapes["compressor.wgate.weight"] = (512, HIDDEN)
    if index in config["index_source_layer_ids"]:
        query = weights(wq_b=(heads * 128, config["q_lora_rank"]), weights_proj=(heads, HIDDEN))
        shapes |= under("indexer", query)
    return shapes


def _engram(config: dict[str, Any], index: int) -> Shapes:
    rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(index)]
    width = config["engram_head_dim"]
    hashes = config["engram_n_heads"] * (config["engram_max_ngram_size"] - 1)
    # The projection gives a key for each of the four residual streams, and one value.
    shapes = weights(embed=(rows, width), wkv=(5 * HIDDEN, hashes * width))
    return under("engram", shapes | {"q_weight": (4, HIDDEN), "k_weight": (4, HIDDEN)})


def _biased(**matrices: tuple[int, int]) -> Shapes:
    return weights(**matrices) | {f"{name}.bias": shape[:1] for name, shape in matrices.items()}


def _vision_tower(tower: dict[str, Any]) -> Shapes:
    width, inner = tower["hidden_size"], tower["intermediate_size"]
    block = weights(norm1=(width,), norm2=(width,))
    block |= under("attn", _biased(wqkv=(3 * width, width), wo=(width, width)))
    block |= under("mlp", weights(w1=(2 * inner, width), w2=(width, inner)))
    shapes = under("vision.patch_embed", _biased(proj=(width, 3 * tower["patch_size"] ** 2)))
    for index in range(tower["num_hidden_layers"]):
        shapes |= under(f"vision.blocks.{index}", block)
    merged = width * tower["downsample_ratio"] ** 2
    shapes |= under("aligner", _biased(w1=(HIDDEN, merged), w2=(HIDDEN, HIDDEN)))
    markers: Shapes = {f"image_{name}": (HIDDEN,) for name in ("start", "end", "newline")}
    return shapes | under("vision", weights(norm=(width,))) | markers


def _mixer(name: str, outputs: int, scales: int) -> Shapes:
    """V4's hyper-connections, which mix four residual streams."""
    shapes: Shapes = {"fn": (outputs, 4 * HIDDEN), "base": (outputs,), "scale": (scales,)}
    return {f"hc_{name}_{part}": shape for part, shape in shapes.items()}


def _layer_mixers() -> Shapes:
    return _mixer("attn", 24, 3) | _mixer("ffn", 24, 3)


def _layer(config: dict[str, Any], index: int) -> Shapes:
    """The layer after the model's last is the MTP layer."""
    kind, is_draft = config["model_type"], index == config["num_hidden_layers"]
    shapes = weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    if "compress_ratios" in config or (config.get("mhc") and not is_draft):
        shapes |= _layer_mixers()
    if kind == "deepseek_v41":
        attention = _sharing_attention(config, index)
    elif kind == "deepseek_v4":
        attention = _compressed_attention(config, config["compress_ratios"][index])
    elif kind == "glm5_next" and index % 4 != 3 and not is_draft:
        attention = _linear_attention(config)
    else:
        attention = _latent_attention(config, index)
    dense = index < config.get("first_k_dense_replace", 0)
    mlp = gated_mlp(HIDDEN) if dense else _experts(config["moe_intermediate_size"])
    if index < config.get("num_hash_layers", 0):
        del mlp["gate.e_score_correction_bias"]
        mlp["topk.tid2eid"] = (VOCABULARY, config["num_experts_per_tok"])
    if kind == "deepseek_v41" and "vision_config" in config:
        mlp["gate.e_score_correction_bias_vl"] = (EXPERTS,)
    if index in config.get("engram_layer_ids", ()):
        shapes |= _engram(config, index)
    return shapes | under("self_attn", attention) | under("mlp", mlp)


def _mtp_draft(config: dict[str, Any]) -> Shapes:
    index = config["num_hidden_layers"]
    shapes = _layer(config, index) | weights(enorm=(HIDDEN,), hnorm=(HIDDEN,))
    shapes["shared_head.norm.weight"] = (HIDDEN,)
    if config["model_type"] == "deepseek_v4":
        shapes |= weights(e_proj=(HIDDEN, HIDDEN), h_proj=(HIDDEN, HIDDEN)) | _mixer("head", 4, 1)
    else:
        shapes |= weights(eh_proj=(HIDDEN, 2 * HIDDEN))
    return under(f"model.layers.{index}", shapes)


def _dspark_draft(config: dict[str, Any]) -> Shapes:
    """DSPARK has a stage for each layer that it reads. SGLang takes only DeepSeek's names here."""
    stages, rank = len(config["dspark_target_layer_ids"]), config["dspark_markov_rank"]
    stage = weights(attn_norm=(HIDDEN,), ffn_norm=(HIDDEN,)) | _layer_mixers()
    stage |= under("attn", _window_attention(config))
    stage |= under("ffn", _experts(config["moe_intermediate_size"]))
    first = weights(main_proj=(HIDDEN, stages * HIDDEN), main_norm=(HIDDEN,))
    markov = weights(markov_w1=(VOCABULARY, rank), markov_w2=(VOCABULARY, rank))
    last = weights(norm=(HIDDEN,)) | under("markov_head", markov)
    last["confidence_head.proj.weight"] = (1, HIDDEN + rank)
    shapes = under("mtp.0", first) | under(f"mtp.{stages - 1}", last)
    for index in range(stages):
        shapes |= under(f"mtp.{index}", stage)
    return shapes


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    """Return every tensor of a flat config's checkpoint, its draft's included."""
    shapes = weights(lm_head=(VOCABULARY, HIDDEN))
    shapes |= under("model", weights(embed_tokens=(VOCABULARY, HIDDEN), norm=(HIDDEN,)))
    if config["model_type"] == "deepseek_v4":
        shapes |= under("model", _mixer("head", 4, 1))
    if config["model_type"] == "deepseek_v41" and "vision_config" in config:
        shapes |= _vision_tower(config["vision_config"])
    for index in range(config["num_hidden_layers"]):
        shapes |= under(f"model.layers.{index}", _layer(config, index))
    return shapes | (_dspark_draft(config) if "dspark_block_size" in config else _mtp_draft(config))

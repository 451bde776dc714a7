"""The tensors of a tiny Hy4, Hy4-flash or GigaChat4, under the published checkpoints' names."""

from __future__ import annotations

import zlib

import torch

from nsa_plugin.local_server.published_features import Config
from nsa_plugin.local_server.published_gated import GIGACHAT_TYPE, HY4_FLASH_TYPE, HY4_TYPE, WINDOW
from nsa_plugin.local_server.tiny_architectures import EXPERTS, HIDDEN, VOCABULARY
from nsa_plugin.local_server.tiny_shapes import (
    Shapes,
    experts,
    gated_mlp,
    latent_attention,
    under,
    weights,
)

_STREAMS, _GATE_RANK, _INDEX_WIDTH, _INDEX_GROUP = 4, 16, 128, 4
_LATENT_GAIN = 3
"""A near-even mean of 2,048 values would not show in the output. This sharpens the scores."""
_LARGEST_SINK = 14
"""Those sharper scores of 2,048 tokens weigh about as much as a sink of 11."""
_OUTPUT_GAIN = 0.4
"""Rounding changes a few selected tokens. At full strength, the later layers would amplify that."""
_LAST_OF_ATTENTION = {
    HY4_TYPE: "o_proj.weight",
    HY4_FLASH_TYPE: "post_proj_norm.weight",
    GIGACHAT_TYPE: "post_self_attn_layernorm.weight",
}


def tensor_shapes(config: Config) -> Shapes:
    """Return every tensor of a flat config's checkpoint, its draft's included."""
    by_type = {HY4_TYPE: _hy4, GIGACHAT_TYPE: _gigachat}
    model = by_type.get(config["model_type"], _hy4_flash)(config)
    model |= weights(embed_tokens=(VOCABULARY, HIDDEN), norm=(HIDDEN,))
    return under("model", model) | weights(lm_head=(VOCABULARY, HIDDEN))


def adjusted(name: str, tensor: torch.Tensor, config: Config, seed: int) -> torch.Tensor:
    """Make attention and its sinks show in the output, given gains of 1 and other vectors of 0."""
    if name.endswith("learnable_sink_param"):
        dice = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        spread = torch.linspace(0, _LARGEST_SINK, len(tensor))
        return spread[torch.randperm(len(tensor), generator=dice)]
    if name.endswith("kv_a_layernorm.weight") and config["model_type"] != GIGACHAT_TYPE:
        return _LATENT_GAIN * tensor
    if name.endswith(_LAST_OF_ATTENTION[config["model_type"]]):
        return _OUTPUT_GAIN * tensor
    if name.endswith("embed_tokens.weight"):  # or the first layer's attention would be all there is
        return HIDDEN**0.5 * tensor
    if name.endswith("lookup_table"):
        return torch.arange(len(tensor))
    return tensor + 1 if name.endswith("unified_pre_gamma") else tensor


def _vectors(*names: str) -> Shapes:
    return weights(**dict.fromkeys(names, (HIDDEN,)))


def _layer_norms() -> Shapes:
    return _vectors("input_layernorm", "post_attention_layernorm")


def _mtp_inputs() -> Shapes:
    return _vectors("enorm", "hnorm") | weights(eh_proj=(HIDDEN, 2 * HIDDEN))


def _mixer(name: str, outputs: int, scales: int) -> Shapes:
    """Hy4's hyper-connections, which mix four residual streams."""
    shapes: Shapes = {"fn": (outputs, _STREAMS * HIDDEN), "base": (outputs,), "scale": (scales,)}
    return {f"{name}_{part}": shape for part, shape in shapes.items()}


def _with_mixers(layers: list[Shapes]) -> Shapes:
    shapes = _mixer("hc_head.hc_head", _STREAMS, 1)
    for index, layer in enumerate(layers):
        for name in ("hc_attn_layer", "hc_mlp_layer"):
            layer = layer | _mixer(f"{name}.hc_pre.hc", 2 * _STREAMS, 2)
        shapes |= under(f"layers.{index}", layer)
    return shapes


def _stacked_experts(config: Config, hidden: int) -> Shapes:
    """Two tensors hold all routed experts of a layer, which work on `hidden` channels."""
    width = config["moe_intermediate_size"]
    shapes = {name: own for name, own in experts(width).items() if not name.startswith("experts.")}
    shapes["experts.gate_up_proj"] = (EXPERTS, 2 * width, hidden)
    return shapes | {"experts.down_proj": (EXPERTS, hidden, width)}


def _hy4_attention(config: Config, index: int) -> Shapes:
    heads = config["num_attention_heads"]
    own = weights(linear_gate=(heads * config["v_head_dim"], HIDDEN))
    return latent_attention(config, index) | own | {"learnable_sink_param": (heads,)}


def _hy4(config: Config) -> Shapes:
    def layer(index: int) -> Shapes:
        mlp = _stacked_experts(config, HIDDEN) if index else gated_mlp(HIDDEN)
        attention = _hy4_attention(config, index)
        return _layer_norms() | under("self_attn", attention) | under("mlp", mlp)

    depth = config["num_hidden_layers"]
    draft = layer(depth) | _mtp_inputs() | _vectors("final_layernorm")
    return _with_mixers(list(map(layer, range(depth)))) | under("mtp_layers.0", draft)


def _flash_attention(config: Config, heads: int) -> Shapes:
    """The window layers and the draft's layers have no indexer."""
    whole = _hy4_attention(config | {"num_attention_heads": heads}, 0)
    own = {name: shape for name, shape in whole.items() if not name.startswith("indexer.")}
    return own | _vectors("post_proj_norm")


def _pooling_indexer(config: Config) -> Shapes:
    heads, square = config["index_n_heads"], (_INDEX_WIDTH, _INDEX_WIDTH)
    return {"intra_group_ape": (_INDEX_GROUP, _INDEX_WIDTH)} | weights(
        query_projection=(heads * _INDEX_WIDTH, config["q_lora_rank"]),
        head_weight_projection=(heads, HIDDEN),
        token_key_projection=(_INDEX_WIDTH, HIDDEN),
        token_key_norm=(_INDEX_WIDTH,),
        key_value_projection=square,
        key_gate_projection=square,
        key_norm=(_INDEX_WIDTH,),
    )


def _latent_experts(config: Config) -> Shapes:
    latent = config["routed_expert_hidden_size"]
    shapes = _stacked_experts(config, latent) | _vectors("combine_output_norm")
    return shapes | weights(
        routed_expert_down_proj=(latent, HIDDEN), routed_expert_up_proj=(HIDDEN, latent)
    )


def _engram(config: Config, number: int) -> Shapes:
    rows = [size for each in config["engram_layer_head_vocab_sizes"][str(number)] for size in each]
    width = config["engram_n_embed_per_ngram"] // config["engram_n_head_per_ngram"]
    shapes: Shapes = {"lookup_table": (VOCABULARY,), "unified_pre_gamma": (HIDDEN,)}
    shapes["multi_head_embedding.embedding.weight"] = (sum(rows), width)
    shapes |= {f"lookup_per_head_norms.{head}.weight": (width,) for head in range(len(rows))}
    for stream in range(_STREAMS):
        shapes |= _vectors(f"norm_key.{stream}", f"norm_query.{stream}")
        shapes[f"unified_per_hc_scales.{stream}"] = (HIDDEN,)
    for name in ("value_proj", *(f"key_projs.{stream}" for stream in range(_STREAMS))):
        shapes |= {f"{name}.weight": (HIDDEN, len(rows) * width), f"{name}.bias": (HIDDEN,)}
    return shapes


def _dfly_draft(config: Config) -> Shapes:
    layer = _layer_norms() | under("mlp", gated_mlp(HIDDEN))
    layer |= under("self_attn", _flash_attention(config, config["num_attention_heads"]))
    wide = (HIDDEN, 2 * HIDDEN)
    correction = weights(gate_proj=wide, up_proj=wide, down_proj=(HIDDEN, HIDDEN))
    shapes = _vectors("final_norm") | under("mtp_fusion", _mtp_inputs() | {"gate": (HIDDEN,)})
    shapes |= under("hidden_correction", correction | _vectors("hidden_norm", "embed_norm"))
    for index in range(config["dfly_num_hidden_layers"]):
        shapes |= under(str(index), layer)
    return shapes


def _hy4_flash(config: Config) -> Shapes:
    def layer(index: int, kind: str) -> Shapes:
        if kind == WINDOW:
            attention = _flash_attention(config, config["swa_num_attention_heads"])
        else:
            attention = _flash_attention(config, config["num_attention_heads"])
            attention |= under("compressed_indexer", _pooling_indexer(config))
        mlp = _latent_experts(config) if index else gated_mlp(HIDDEN) | _vectors("post_fc2_norm")
        shapes = _layer_norms() | under("self_attn", attention) | under("mlp", mlp)
        if index + 1 in config["engram_layer_ids"]:
            shapes |= under("engram_layer", _engram(config, index + 1))
        return shapes

    layers = [layer(index, kind) for index, kind in enumerate(config["layer_types"])]
    return _with_mixers(layers) | under("dfly_layers", _dfly_draft(config))


def _gated_norms(width: int, *names: str) -> Shapes:
    """Each of GigaChat4's norms is followed by a gate of low rank."""
    gate = weights(gate_up_projection=(_GATE_RANK, width), gate_down_projection=(width, _GATE_RANK))
    own = gate | {"weight": (width,)}
    return {name: shape for norm in names for name, shape in under(norm, own).items()}


def _gigachat_attention(config: Config, index: int) -> Shapes:
    shapes = latent_attention(config, index)
    del shapes["indexer.k_norm.bias"]
    shapes |= _gated_norms(config["q_lora_rank"], "q_a_layernorm")
    shapes |= _gated_norms(config["kv_lora_rank"], "kv_a_layernorm")
    return shapes | weights(
        gate_proj=(config["num_attention_heads"] * config["v_head_dim"], HIDDEN)
    )


def _linear_attention(config: Config) -> Shapes:
    heads, head_width = config["linear_num_value_heads"], config["linear_value_head_dim"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * head_width
    vectors: Shapes = {"A_log": (heads,), "dt_bias": (heads,)}
    return vectors | weights(
        in_proj_qkvz=(2 * keys + 2 * values, HIDDEN),
        in_proj_ba=(2 * heads, HIDDEN),
        conv1d=(2 * keys + values, 1, 4),
        norm=(head_width,),
        out_proj=(HIDDEN, values),
    )


def _gigachat(config: Config) -> Shapes:
    """The layer after the model's last is the MTP layer, whose MLP is dense."""
    depth, shapes = config["num_hidden_layers"], _gated_norms(HIDDEN, "norm")
    sandwich = ("input", "post_self_attn", "post_attention", "post_feedforward")
    for index in range(depth + 1):
        is_draft = index == depth
        is_sparse = is_draft or index in config["full_attention_layers"]
        attention = _gigachat_attention(config, index) if is_sparse else _linear_attention(config)
        is_dense = is_draft or index < config["first_k_dense_replace"]
        mlp = gated_mlp(HIDDEN) if is_dense else experts(config["moe_intermediate_size"])
        layer = _gated_norms(HIDDEN, *(f"{name}_layernorm" for name in sandwich))
        if is_draft:
            layer |= _mtp_inputs() | _gated_norms(HIDDEN, "enorm", "hnorm", "shared_head.norm")
        layer |= under("self_attn", attention) | under("mlp", mlp)
        shapes |= under(f"layers.{index}", layer)
    return shapes

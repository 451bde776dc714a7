"""The tiny MiniMax's and Qwen's tensors: their published names, their shapes, and their scales."""

from __future__ import annotations

import itertools
import re

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.local_server.published_block_sparse import MINIMAX_TYPE
from nsa_plugin.local_server.published_features import Config, primes_from
from nsa_plugin.local_server.tiny_shapes import Shapes, gated_mlp, under, weights

_QUIET_OUTPUTS = re.compile(r"(down_proj|w2|out_proj|value_proj|ple\.conv1d)(\.weight)?$")
_QUIET_GAIN = 1 / 8
_QUERY_GAIN = 1.5
_MINIMAX_GAIN, _QWEN_GAIN = 8, 32
"""Qwen's output gate and its mixing of residual streams each halve what attention adds."""


def with_heads(config: Config, heads: int) -> Config:
    """Change the count of KV heads too, so that each keeps its published group of heads."""
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    if heads % group:
        raise ValueError(
            f"this model has {group} heads for each KV head, and so cannot have {heads}"
        )
    changes: Config = {"num_attention_heads": heads, "num_key_value_heads": heads // group}
    if sparse := config.get("sparse_attention_config"):
        changes["sparse_attention_config"] = sparse | {"sparse_num_index_heads": heads // group}
    return config | changes


def with_linear_heads_for(config: Config, ranks: int) -> Config:
    """Give every rank the config's count. SGLang takes minutes to tune its kernels for another."""
    names = config.keys() & {"linear_num_key_heads", "linear_num_value_heads"}
    return config | {name: config[name] * ranks for name in names}


def tensor_shapes(config: Config) -> Shapes:
    return _minimax(config) if config["model_type"] == MINIMAX_TYPE else _qwen(config)


def rescaled(name: str, tensor: torch.Tensor, config: Config) -> torch.Tensor:
    """Make every selected block show in the output, given matrices that keep a variance of 1.

    Attention averages some hundreds of values, so its output is amplified to an embedding's size.
    The other sublayers are turned down. What they add to all tokens alike would survive that
    average, and drown the rest.
    """
    if name.endswith("embed_tokens.weight"):
        return tensor * config["hidden_size"] ** 0.5
    if name.endswith("self_attn.o_proj.weight"):
        return tensor * (_MINIMAX_GAIN if config["model_type"] == MINIMAX_TYPE else _QWEN_GAIN)
    if _QUIET_OUTPUTS.search(name):
        return tensor * _QUIET_GAIN
    if tensor.ndim == 1 and name.endswith(".weight") and "linear_attn" not in name:
        # These norms store their gain less 1.
        return tensor * (_QUERY_GAIN if name.endswith("self_attn.q_norm.weight") else 1) - 1
    return tensor


def _attention(config: Config, outputs_of_a_query: int) -> Shapes:
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    return weights(
        q_proj=(outputs_of_a_query * queries, hidden),
        k_proj=(keys, hidden),
        v_proj=(keys, hidden),
        o_proj=(hidden, queries),
        q_norm=(width,),
        k_norm=(width,),
    )


def _minimax_experts(config: Config) -> Shapes:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]
    shapes: Shapes = {"gate.weight": (count, hidden), "e_score_correction_bias": (count,)}
    expert = weights(w1=(width, hidden), w2=(hidden, width), w3=(width, hidden))
    for index in range(count):
        shapes |= under(f"experts.{index}", expert)
    return shapes | under("shared_experts", gated_mlp(width, hidden))


def _minimax_layer(config: Config, index: int) -> Shapes:
    hidden, sparse = config["hidden_size"], config["sparse_attention_config"]
    attention, width = _attention(config, 1), sparse["sparse_index_dim"]
    if sparse["sparse_attention_freq"][index]:
        attention |= weights(
            index_q_proj=(sparse["sparse_num_index_heads"] * width, hidden),
            index_k_proj=(width, hidden),
            index_q_norm=(width,),
            index_k_norm=(width,),
        )
    shapes = weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
    shapes |= under("self_attn", attention)
    if config["moe_layer_freq"][index]:
        return shapes | under("block_sparse_moe", _minimax_experts(config))
    return shapes | under("mlp", gated_mlp(config["dense_intermediate_size"], hidden))


def _minimax(config: Config) -> Shapes:
    table = (config["vocab_size"], config["hidden_size"])
    model = weights(embed_tokens=table, norm=table[1:])
    for index in range(config["num_hidden_layers"]):
        model |= under(f"layers.{index}", _minimax_layer(config, index))
    return under("language_model", under("model", model) | weights(lm_head=table))


def _stream_mixer(config: Config, writes_back: bool) -> Shapes:
    """Qwen's hyper-connections, which mix its residual streams."""
    count, rank = config["hc_count"], config["hc_lowrank"]
    streams = count * config["hidden_size"]
    shapes = weights(
        hc_norm=(streams,),
        input_mix_weight_down=(rank, streams),
        input_mix_weight_up=(streams, rank),
    )
    return shapes | (weights(block_inject_weight=(count, streams)) if writes_back else {})


def _qwen_linear_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {"A_log": (heads,), "dt_bias": (heads,)} | weights(
        in_proj_qkv=(channels, hidden),
        in_proj_z=(values, hidden),
        in_proj_a=(heads, hidden),
        in_proj_b=(heads, hidden),
        conv1d=(channels, 1, config["linear_conv_kernel_dim"]),
        norm=(config["linear_value_head_dim"],),
        out_proj=(hidden, values),
    )


def _qwen_sparse_attention(config: Config) -> Shapes:
    """Each query comes with its output gate."""
    heads, width = config["indexer_n_heads"] + 1, config["indexer_head_dim"]
    indexer = weights(
        index_qk_proj=(heads * width, config["hidden_size"]),
        q_layernorm=(width,),
        k_layernorm=(width,),
    )
    return _attention(config, 2) | under("indexer", indexer)


def _qwen_experts(config: Config) -> Shapes:
    hidden, count = config["hidden_size"], config["num_experts"]
    width = config["moe_intermediate_size"]
    return (
        weights(gate=(count, hidden), shared_expert_gate=(1, hidden))
        | under("shared_expert", gated_mlp(config["shared_expert_intermediate_size"], hidden))
        | {"experts.gate_up_proj": (count, 2 * width, hidden)}
        | {"experts.down_proj": (count, hidden, width)}
    )


def _qwen_ngrams(config: Config) -> Shapes:
    """Each hash function owns a prime number of the table's rows. The table is stored in parts."""
    hidden, width = config["hidden_size"], config["ple_embed_dim"]
    streams, parts = config["hc_count"] * hidden, config["split_ngram_parts"]
    hashes = config["heads_per_ngram"] * (config["ngram_size"] - 1)
    step = config["make_ngram_vocab_size_divisible_by"]
    owned = itertools.islice(primes_from(config["ngram_vocab_size_base"]), hashes)
    part = (cdiv(sum(owned), step) * step // parts, width // hashes)
    table = weights(**{f"shard_{index}": part for index in range(parts)})
    return under("ple_embedding.ngram_embedding", table) | weights(
        key_proj=(streams, width),
        value_proj=(hidden, width),
        norm_key=(streams,),
        norm_query=(streams,),
        norm_conv=(streams,),
        conv1d=(streams, 1, config["ple_conv_kernel_size"]),
    )


def _qwen_stack(config: Config, layer_types: list[str]) -> Shapes:
    shapes = under("hyper_connection_mixer", _stream_mixer(config, writes_back=False))
    for index, kind in enumerate(layer_types):
        layer = under("mlp", _qwen_experts(config))
        for name in ("attn_hyper_connection", "mlp_hyper_connection"):
            layer |= under(name, _stream_mixer(config, writes_back=True))
        if kind == "linear_attention":
            layer |= under("linear_attn", _qwen_linear_attention(config))
        else:
            layer |= under("self_attn", _qwen_sparse_attention(config))
        shapes |= under(f"layers.{index}", layer)
    return shapes


def _qwen(config: Config) -> Shapes:
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    (ngram_layer,) = config["ple_layer_ids"]
    model = _qwen_stack(config, config["layer_types"]) | weights(embed_tokens=table)
    model |= under(f"layers.{ngram_layer - 1}.ple", _qwen_ngrams(config))
    draft = _qwen_stack(config, ["full_attention"]) | weights(
        fc_embedding=(hidden, hidden),
        fc_hidden=(hidden, hidden),
        pre_fc_norm_embedding=(hidden,),
        pre_fc_norm_hidden=(config["hc_count"] * hidden,),
    )
    return under("model.language_model", model) | under("mtp", draft) | weights(lm_head=table)

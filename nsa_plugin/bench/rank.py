"""One tensor-parallel rank's share of a model, as a model of its own that fits one GPU."""

from __future__ import annotations

from nsa_plugin.bench import fields
from nsa_plugin.bench.models import Config

_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
_SHARDED = ("num_attention_heads", "intermediate_size", "moe_intermediate_size")
"""With the vocabulary. The indexer, the latent ranks and the count of experts stay whole."""
_SIZES = (
    *_SHARDED,
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "max_position_embeddings",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "index_n_heads",
    "index_head_dim",
    "n_routed_experts",
)
_VOCABULARY_STEP = 64
_RESERVED_BYTES = 20 * 2**30
"""About what SGLang keeps back for activations and graphs."""


def split(config: Config, tp: int) -> Config:
    """Return the config of one rank of `tp`, or raise `ValueError` with the obstacle."""
    check_model(config)
    quantisation = fields.optional_object(config, "quantization_config")
    method = quantisation.get("quant_method", "fp8")
    if method != "fp8":
        raise ValueError(f"bench makes bf16 and FP8 weights, but this model's are {method}")
    block = max([1, *fields.optional_list(quantisation, "weight_block_size", int)])
    for name in _SHARDED:
        if config[name] % tp:
            raise ValueError(f"--tp {tp} does not divide the model's {name}, {config[name]}")
    for name in ("intermediate_size", "moe_intermediate_size"):
        if config[name] // tp % block:
            raise ValueError(
                f"--tp {tp} leaves a rank {config[name] // tp} of {name}, which is not a whole "
                f"number of the weights' {block}-wide FP8 blocks"
            )
    rank = config | {name: config[name] // tp for name in _SHARDED}
    rank["num_key_value_heads"] = rank["num_attention_heads"]
    rank["vocab_size"] = -(-config["vocab_size"] // (tp * _VOCABULARY_STEP)) * _VOCABULARY_STEP
    # The model's special tokens may lie in another rank's share, and its own code is not run.
    rank |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    rank.pop("auto_map", None)
    return rank


def with_layers(rank: Config, layers: int) -> Config:
    """Keep the first `layers`, in the lists that have an entry for each layer too."""
    depth = rank["num_hidden_layers"]
    if layers > depth:
        raise ValueError(f"--layers is {layers}, but the model has {depth}")
    by_layer = {
        name: value[:layers]
        for name, value in rank.items()
        if name.endswith(("_types", "_pattern"))
        and isinstance(value, list | str)
        and len(value) == depth
    }
    return rank | by_layer | {"num_hidden_layers": layers}


def layers_that_fit(rank: Config, tokens: int, card_bytes: int) -> int:
    """Return the most layers for which a card holds the weights and `tokens` of bf16 KV."""
    for layers in range(rank["num_hidden_layers"], 0, -1):
        if needed_bytes(with_layers(rank, layers), tokens) <= card_bytes - _RESERVED_BYTES:
            return layers
    raise ValueError(
        f"not even one layer with {tokens:,} tokens of KV fits this GPU's "
        f"{card_bytes / 2**30:.0f} GiB: choose smaller loads or a larger --tp"
    )


def needed_bytes(rank: Config, tokens: int) -> int:
    """Estimate the weights and the KV cache, the draft layer's included."""
    hidden, heads, q_rank = rank["hidden_size"], rank["num_attention_heads"], rank["q_lora_rank"]
    plain, rope, value = rank["qk_nope_head_dim"], rank["qk_rope_head_dim"], rank["v_head_dim"]
    latent, index = rank["kv_lora_rank"], rank["index_head_dim"]
    attention = (
        hidden * (q_rank + latent + rope + heads * value + index)
        + q_rank * (heads * (plain + rope) + rank["index_n_heads"] * index)
        + latent * heads * (plain + value)
    )
    experts = rank["n_routed_experts"] + (rank.get("n_shared_experts") or 0)
    layers = rank["num_hidden_layers"] + 1
    dense = min(rank.get("first_k_dense_replace") or 0, rank["num_hidden_layers"])
    mlp_width = dense * rank["intermediate_size"]
    mlp_width += (layers - dense) * experts * rank["moe_intermediate_size"]
    weight_bytes = 1 if rank.get("quantization_config") else 2
    weights = (layers * attention + 3 * hidden * mlp_width) * weight_bytes
    embeddings = 2 * rank["vocab_size"] * hidden * 2
    token_bytes = (latent + rope) * 2 + index + 4
    return weights + embeddings + layers * tokens * token_bytes


def check_model(config: Config) -> None:
    """Raise `ValueError` unless this is a model that bench knows, with every size it needs."""
    names = fields.optional_list(config, "architectures", str)
    name = names[0] if names else "a model with no architecture"
    if not (fields.optional_object(config, "text_config") or config).get("index_topk"):
        raise ValueError(f"{name} has no sparse attention: its config lacks index_topk")
    if name not in _ARCHITECTURES:
        raise ValueError(f"bench cannot yet split {name}, only DeepSeek-V3.2 and GLM-5")
    for size in (*_SIZES, "index_topk"):
        fields.count(config, size)
    for size in ("n_shared_experts", "first_k_dense_replace", "num_nextn_predict_layers"):
        fields.optional_count(config, size)

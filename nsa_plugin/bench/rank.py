"""One tensor-parallel rank's share of a model, as a model of its own that fits one GPU."""

from __future__ import annotations

from nsa_plugin.bench import fields
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.families.family import Config
from nsa_plugin.local_server.published_features import flattened

_SIZES = (
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "max_position_embeddings",
    "num_attention_heads",
)
"""Every family has these."""
_VOCABULARY_STEP = 64
_RESERVED_BYTES = 20 * 2**30
"""About what SGLang keeps back for activations and graphs."""


def language_model(config: Config) -> Config:
    """Return the language model's fields in one flat config.

    Raise `ValueError` unless this is a model that bench knows, with every size that it needs.
    """
    fields.optional_object(config, "text_config")
    flat = flattened(config)
    family = family_of(flat)
    for name in _SIZES:
        fields.count(flat, name)
    for name in ("n_shared_experts", "num_nextn_predict_layers", "dspark_block_size"):
        fields.optional_count(flat, name)
    family.check(flat)
    return flat


def split(config: Config, tp: int) -> Config:
    """Return the config of one rank of `tp`, or raise `ValueError` with the obstacle."""
    config = language_model(config)
    method = fields.optional_object(config, "quantization_config").get("quant_method", "fp8")
    if method != "fp8":
        raise ValueError(f"bench makes bf16, FP8 and FP4 weights, but this model's are {method}")
    rank = config | family_of(config).share(config, tp)
    rank["vocab_size"] = -(-config["vocab_size"] // (tp * _VOCABULARY_STEP)) * _VOCABULARY_STEP
    # The model's special tokens may lie in another rank's share, and its own code is not run.
    rank |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    if "dspark_noise_token_id" in rank:
        rank["dspark_noise_token_id"] = rank["vocab_size"] - 1
    if "image_token_id" in rank:
        rank["image_token_id"] = rank["vocab_size"] - 2
    rank.pop("auto_map", None)
    return rank


def with_layers(rank: Config, layers: int) -> Config:
    """Keep `layers` layers, in the lists that have an entry for each layer too."""
    depth, family = rank["num_hidden_layers"], family_of(rank)
    if layers > depth:
        raise ValueError(f"--layers is {layers}, but the model has {depth}")
    if layers == depth:
        return dict(rank)
    if layers < family.least_layers:
        raise ValueError(f"--layers is {layers}, but {family.name} needs {family.least_layers}")
    by_layer = {
        name: value[:layers]
        for name, value in rank.items()
        if name.endswith(("_types", "_pattern"))
        and isinstance(value, list | str)
        and len(value) == depth
    }
    return rank | by_layer | family.cut(rank, layers) | {"num_hidden_layers": layers}


def layers_that_fit(rank: Config, tokens: int, card_bytes: int, fp8_kv: bool = False) -> int:
    """Return the most layers for which a GPU holds the weights and `tokens` of KV."""
    least = min(family_of(rank).least_layers, rank["num_hidden_layers"])
    for layers in range(rank["num_hidden_layers"], least - 1, -1):
        if needed_bytes(with_layers(rank, layers), tokens, fp8_kv) <= card_bytes - _RESERVED_BYTES:
            return layers
    shortest = "one layer" if least == 1 else f"a model of {least} layers"
    raise ValueError(
        f"not even {shortest} with {tokens:,} tokens of KV fits this GPU's "
        f"{card_bytes / 2**30:.0f} GiB: choose smaller loads or a larger --tp"
    )


def needed_bytes(rank: Config, tokens: int, fp8_kv: bool = False) -> int:
    """Estimate the weights and the KV cache, the draft's included."""
    embeddings = 2 * rank["vocab_size"] * rank["hidden_size"] * 2
    return embeddings + family_of(rank).layer_bytes(rank, tokens, fp8_kv)

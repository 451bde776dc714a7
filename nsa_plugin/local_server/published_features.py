"""The config fields with which the published checkpoints state their features, at any size.

`bench` gives these features to real-size models, and `tiny-model` to small ones. Each constant,
and each function but `nested`, gives fields to merge into a flat config.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

Config = dict[str, Any]

_FP8: Config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_BY_128 = _FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128]}

GLM_QUANTISATION: Config = {"quantization_config": _FP8_BY_128}
"""FP8 weights, with a scale for each block of 128 by 128."""
V32_QUANTISATION: Config = {"quantization_config": _FP8_BY_128 | {"scale_fmt": "ue8m0"}}
"""As GLM's, but every scale is a power of two."""
V4_QUANTISATION: Config = V32_QUANTISATION | {"expert_dtype": "fp4"}
"""As V3.2's, but the routed experts are FP4, with a scale for every 32 weights of a row."""
V41_QUANTISATION: Config = {
    "quantization_config": _FP8
    | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
}
"""As V4's, but the FP8 blocks are 32 by 32."""

V32_CONTEXT: Config = {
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
MILLION_TOKEN_CONTEXT: Config = {
    "max_position_embeddings": 1048576,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
"""The context of V4 and V4.1. SGLang sizes its graphs' buffers by it."""

POOLED_INDEX_KEYS: Config = {
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
}
"""GLM-5.3-Flash has one index key for every four tokens."""

_ENGRAM_HEADS, _LONGEST_NGRAM = 8, 4
_OUTER_FIELDS = (
    "architectures",
    "model_type",
    "dtype",
    "torch_dtype",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "image_token_id",
    "quantization_config",
    "vision_config",
)


def has_fp4_experts(config: Config) -> bool:
    """Say whether the routed experts are FP4. V4 and V4.1 state that in different places."""
    quantisation = config.get("quantization_config") or {}
    return "fp4" in (config.get("expert_dtype"), quantisation.get("expert_dtype"))


def hash_layers(count: int = 3) -> Config:
    """V4's first layers choose a token's experts from a table. Some releases read either name."""
    return {"num_hash_layers": count, "n_hash_layers": count}


def engram(
    layer_ids: Sequence[int] = (1, 14), rows: int = 16_000_000, distinct_tokens: int = 99_092
) -> Config:
    """V4.1 looks up the hashes of each token's n-grams in a table, in each of these layers.

    A layer has 24 hash functions, and each owns a prime number of its table's rows, from `rows` up.
    A row takes 264 bytes. `distinct_tokens` is how many tokens of the tokenizer still differ once
    case, accents and spacing are ignored. SGLang counts them too, and stops if it disagrees.
    """
    primes, hashes = primes_from(rows), _ENGRAM_HEADS * (_LONGEST_NGRAM - 1)
    return {
        "engram_layer_ids": list(layer_ids),
        "engram_num_embeddings": [sum(itertools.islice(primes, hashes)) for _ in layer_ids],
        "engram_max_ngram_size": _LONGEST_NGRAM,
        "engram_vocab_size": rows,
        "engram_n_heads": _ENGRAM_HEADS,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": distinct_tokens,
    }


def primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def vision_tower(layers: int = 32, image_token_id: int = 129_264) -> Config:
    """V4.1's image encoder. A prompt has the token `image_token_id` where an image belongs."""
    return {
        "image_token_id": image_token_id,
        "vision_config": {
            "model_type": "deepseek_v41_vision",
            "num_hidden_layers": layers,
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "intermediate_size": 2816,
            "patch_size": 14,
            "rope_theta": 10000,
            "downsample_ratio": 3,
            "max_image_tokens": 1024,
            "min_pixels": 295936,
            "max_wh_ratio": None,
        },
    }


def nested(config: Config) -> Config:
    """Return a flat config as V4.1 publishes it, with the language model's under `text_config`."""
    outer = {name: value for name, value in config.items() if name in _OUTER_FIELDS}
    text = {name: value for name, value in config.items() if name not in _OUTER_FIELDS}
    return outer | {"text_config": {"model_type": f"{config['model_type']}_text"} | text}


def flattened(config: Config) -> Config:
    """Undo `nested`. A config that is flat already is returned as it is."""
    outer = {name: value for name, value in config.items() if name != "text_config"}
    return (config.get("text_config") or {}) | outer

"""DeepSeek-V4.1: V4's attention, with compressed caches and selections that layers share."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.family import Config
from nsa_plugin.bench.families.v4 import SHARED, V4
from nsa_plugin.local_server import published_features as features

_FLASH: Config = SHARED | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "hidden_size": 5120,
    "rms_norm_eps": 1e-20,
    "num_attention_heads": 64,
    "o_groups": 8,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "index_topk": 512,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
    **features.engram(),
    **features.vision_tower(),
    **features.V41_QUANTISATION,
}
_SOURCES = ("kv_source_layer_ids", "index_source_layer_ids")
"""A layer reads the cache and the selection of the nearest source at or before it."""
_VISION_BYTES = 2**30
"""The published tower takes about this much."""


class V41(V4):
    name = "DeepSeek-V4.1"
    published: ClassVar[Mapping[str, Config]] = {"v4.1": features.nested(_FLASH)}
    oldest_sglang = "0.5.23"
    models_links = False  # under bounded replay, the later layers see only a prompt's end
    ratios = (0, 1, 2)

    def recognises(self, architecture: str, config: Config) -> bool:
        return config.get("model_type") == "deepseek_v41"

    def check(self, config: Config) -> None:
        super().check(config)
        for name in _SOURCES:
            if not fields.layer_ids(config, name):
                raise ValueError(f"the config's {name} must name a layer")
        if config.get("candidate_source_layer_id") != -1:
            fields.optional_count(config, "candidate_source_layer_id")
        if fields.layer_ids(config, "engram_layer_ids"):
            fields.count(config, "engram_vocab_size")
            fields.count(config, "engram_head_dim")
            fields.optional_list(config, "engram_num_embeddings", int)
        fields.optional_object(config, "vision_config")

    def share(self, config: Config, tp: int) -> Config:
        """Engram's tables are divided by rows."""
        sizes = super().share(config, tp)
        if layers := config.get("engram_layer_ids"):
            sizes |= _engram(layers, config["engram_vocab_size"] // tp)
        return sizes

    def cut(self, config: Config, layers: int) -> Config:
        """Keep evenly spaced layers, since the first ones have no ratio 1 and no candidates.

        Where a source is dropped, the next layer that is kept takes its place.
        """
        ratios, depth = config["compress_ratios"], config["num_hidden_layers"]
        kept = [index * depth // layers for index in range(layers)]
        changes = super().cut(config, layers)
        changes["compress_ratios"] = [ratios[layer] for layer in kept] + ratios[depth:]
        for name in _SOURCES:
            changes[name] = sorted({bisect.bisect_left(kept, i) for i in config[name]} - {layers})
        if (source := config.get("candidate_source_layer_id") or 0) > 0:
            changes["candidate_source_layer_id"] = bisect.bisect_left(kept, source)
        if with_engram := config.get("engram_layer_ids"):
            # These move to earlier layers, since SGLang refuses Engram in the last source of KV.
            moved = sorted({max(1, bisect.bisect_right(kept, i) - 1) for i in with_engram})
            changes |= _engram(moved, config["engram_vocab_size"])
        return changes

    def without_extras(self, config: Config) -> Config:
        """Engram and the vision tower stay, since bench writes a tokenizer for them."""
        return config

    def as_published(self, config: Config) -> Config:
        """Engram counts the tokens that differ, and in bench's tokenizer all of them do."""
        if config.get("engram_layer_ids"):
            config = config | {"engram_compressed_vocab_size": config["vocab_size"]}
        return features.nested(config)

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        total = super().layer_bytes(rank, tokens, fp8_kv)
        if rank.get("engram_layer_ids"):  # a row is in FP8, with a scale for every 32 channels
            total += sum(rank["engram_num_embeddings"]) * rank["engram_head_dim"] * 33 // 32
        return total + (_VISION_BYTES if rank.get("vision_config") else 0)

    def draft(self, config: Config) -> str | None:
        """SGLang refuses EAGLE for this model."""
        return "DSPARK" if config.get("dspark_block_size") else None

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        notes = super().differences(whole, served, tp)
        if whole.get("engram_layer_ids"):
            notes.append("Engram hashes a stand-in tokenizer's words.")
        if whole.get("engram_layer_ids") and tp > 1:
            notes.append(
                "Engram's tables have one rank's share of the rows, and every look-up is local. "
                "A true rank reads most rows from the other GPUs."
            )
        if whole.get("vision_config"):
            notes.append(
                "The vision tower is loaded whole, and never runs, since prompts are text."
            )
        if served["num_hidden_layers"] < whole["num_hidden_layers"]:
            notes.append(
                f"{len(served['index_source_layer_ids'])} of these {served['num_hidden_layers']} "
                f"layers select, against {len(whole['index_source_layer_ids'])} of the model's "
                f"{whole['num_hidden_layers']}."
            )
        return notes

    def owned_ratios(self, config: Config) -> list[int]:
        ratios = [config["compress_ratios"][layer] for layer in config["kv_source_layer_ids"]]
        return [ratio for ratio in ratios if ratio]


def _engram(layers: list[int], rows: int) -> Config:
    if not 1 <= rows <= 2**30:
        raise ValueError(f"the config's engram_vocab_size leaves a table {rows:,} rows for a hash")
    return features.engram(layers, rows)

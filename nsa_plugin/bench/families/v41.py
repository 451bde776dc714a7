"""DeepSeek-V4.1: V4's attention, with compressed caches and selections that layers share."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.family import FP8_WEIGHTS, Config
from nsa_plugin.bench.families.v4 import SHARED, V4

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
    "engram_layer_ids": [1, 14],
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
    "quantization_config": FP8_WEIGHTS | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
}
_SOURCES = ("kv_source_layer_ids", "index_source_layer_ids")
"""A layer reads the cache and the selection of the nearest source at or before it."""


class V41(V4):
    name = "DeepSeek-V4.1"
    published: ClassVar[Mapping[str, Config]] = {"v4.1": _FLASH}
    columns = ("stock", "fast")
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
        return changes

    def without_extras(self, config: Config) -> Config:
        config = super().without_extras(config)
        return {name: value for name, value in config.items() if not name.startswith("engram_")}

    def draft(self, config: Config) -> str | None:
        """SGLang refuses EAGLE for this model."""
        return "DSPARK" if config.get("dspark_block_size") else None

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        notes = super().differences(whole, served, tp)
        if whole.get("engram_layer_ids"):
            notes.append("Engram's tables are left out, since they need the model's tokenizer.")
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

"""GLM-5.3-Flash: linear attention, and in every fourth layer sparse attention with pooled keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.dsa import Dsa
from nsa_plugin.bench.families.family import FP8_WEIGHTS, Config, divided, weight_bytes
from nsa_plugin.local_server.published_features import POOLED_INDEX_KEYS

_DEPTH = 45
_LINEAR_LAYERS = [layer for layer in range(_DEPTH) if layer % 4 != 3]
_SPARSE_LAYERS = [layer for layer in range(_DEPTH) if layer % 4 == 3]
_LINEAR_PROJECTIONS = ("q", "k", "v", "b", "f_a", "f_b", "g_a", "g_b", "o", "qkv")
_IN_BF16 = [
    *(
        f"model.layers.{layer}.self_attn.{name}_proj"
        for layer in _LINEAR_LAYERS
        for name in _LINEAR_PROJECTIONS
    ),
    "kv_b_proj",
    "indexer",
    "visual",
]
"""The published checkpoint keeps these weights out of FP8."""
_FLASH: Config = Dsa.published["glm"] | {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "num_hidden_layers": _DEPTH,
    "hidden_size": 4096,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    **POOLED_INDEX_KEYS,
    "index_share_for_mtp_iteration": True,
    "linear_attn_config": {
        "num_heads": 64,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "kda_layers": _LINEAR_LAYERS,
        "full_attn_layers": _SPARSE_LAYERS,
    },
    "n_routed_experts": 288,
    "swiglu_limit": 10.0,
    "mhc": True,
    "quantization_config": FP8_WEIGHTS | {"modules_to_not_convert": _IN_BF16},
}
_LAYER_LISTS = ("kda_layers", "full_attn_layers")
_SMALL_VISION: Config = {
    "depth": 1,
    "hidden_size": 1024,
    "num_heads": 8,
    "intermediate_size": 1024,
    "swiglu_limit": 10.0,
}
"""SGLang builds a vision encoder even for text. Any count of ranks up to 8 can share this one."""


class GlmFlash(Dsa):
    name = "GLM-5.3-Flash"
    published: ClassVar[Mapping[str, Config]] = {"glm-5.3-flash": _FLASH}
    columns = ("stock", "fast")
    oldest_sglang = "0.5.23"
    least_layers = 4
    has_rope = False

    def recognises(self, architecture: str, config: Config) -> bool:
        return config.get("model_type") == "glm5_next"

    def check(self, config: Config) -> None:
        super().check(config)
        linear = fields.optional_object(config, "linear_attn_config")
        for name in ("num_heads", "head_dim"):
            fields.count(linear, name)
        for name in _LAYER_LISTS:
            if not fields.optional_list(linear, name, int):
                raise ValueError(f"the config's linear_attn_config must list its {name}")

    def share(self, config: Config, tp: int) -> Config:
        """Linear attention's heads are divided too."""
        linear = config["linear_attn_config"]
        own = linear | divided(linear, tp, "num_heads")
        return super().share(config, tp) | {"linear_attn_config": own}

    def cut(self, config: Config, layers: int) -> Config:
        linear = config["linear_attn_config"]
        kept = {name: [layer for layer in linear[name] if layer < layers] for name in _LAYER_LISTS}
        return {"linear_attn_config": linear | kept}

    def without_extras(self, config: Config) -> Config:
        vision = _SMALL_VISION | {"out_hidden_size": config["hidden_size"]}
        return config | {"vision_config": vision, "language_model_only": True}

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """A linear layer has bf16 projections in the place of sparse attention, and no KV."""
        linear = rank["linear_attn_config"]
        own = 4 * rank["hidden_size"] * linear["num_heads"] * linear["head_dim"] * 2
        sparse = self.attention_weights(rank) * weight_bytes(rank)
        sparse += tokens * self.token_bytes(rank, fp8_kv)
        if_all_sparse = super().layer_bytes(rank, tokens, fp8_kv)
        return if_all_sparse + len(linear["kda_layers"]) * (own - sparse)

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        return ["The vision encoder is cut to one small block, and never runs."]

"""DeepSeek-V4: a sliding window, and a cache that each layer compresses by 4 or by 128."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.family import (
    Config,
    Family,
    block_width,
    check_latent_sizes,
    divided,
    weight_bytes,
    whole_blocks,
)
from nsa_plugin.bench.loads import Load
from nsa_plugin.kernels.layouts import INDEX_FP8, V4_FP8
from nsa_plugin.local_server import published_features as features

SHARED: Config = {
    **features.MILLION_TOKEN_CONTEXT,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_head_dim": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
}
"""V4.1 has these too."""
_BOTH: Config = SHARED | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "rms_norm_eps": 1e-6,
    "index_n_heads": 64,
    "num_nextn_predict_layers": 1,
    **features.hash_layers(),
    **features.V4_QUANTISATION,
}
_FLASH: Config = {
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "o_groups": 8,
    "q_lora_rank": 1024,
    "index_topk": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
}
_PRO: Config = {
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "o_groups": 16,
    "q_lora_rank": 1536,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
_WINDOW_SHARE = 0.1
"""Stock gives this share of the cache's tokens a slot in each layer's sliding window."""
_STATE_BYTES = 640
"""At ratio 4, the compressors' state takes this much for each slot of a layer's window."""
_FEW_CHUNKS_TOKENS = 16384
_FP4_BYTES = 1 / 2 + 1 / 32
"""A weight takes half a byte, and 32 of them share a scale."""


class V4(Family):
    name = "DeepSeek-V4"
    published: ClassVar[Mapping[str, Config]] = {"v4-flash": _BOTH | _FLASH, "v4-pro": _BOTH | _PRO}
    backend = "dsv4"
    least_layers = 4  # DSPARK needs that many, and they have every ratio
    pads_heads = True
    has_fp4_experts = True
    is_host_bound = True
    ratios: ClassVar[tuple[int, ...]] = (0, 4, 128)

    def recognises(self, architecture: str, config: Config) -> bool:
        is_v41 = config.get("model_type") == "deepseek_v41"
        return architecture == "DeepseekV4ForCausalLM" and not is_v41

    def check(self, config: Config) -> None:
        check_latent_sizes(config)
        for name in ("head_dim", "qk_rope_head_dim", "o_groups", "o_lora_rank"):
            fields.count(config, name)
        fields.optional_count(config, "dspark_n_routed_experts")
        depth = config["num_hidden_layers"]
        ratios = fields.optional_list(config, "compress_ratios", int)
        if len(ratios) < depth or not set(ratios) <= set(self.ratios):
            raise ValueError(
                f"the config's compress_ratios must give each of its {depth} layers one of "
                f"{self.ratios}, but it is {ratios}"
            )
        fields.layer_ids(config, "dspark_target_layer_ids")

    def share(self, config: Config, tp: int) -> Config:
        """The sinks follow the heads. The indexer and both compressors are whole on every rank."""
        sizes = divided(config, tp, "num_attention_heads", "o_groups", "moe_intermediate_size")
        width = whole_blocks(sizes["moe_intermediate_size"], block_width(config))
        return sizes | {"moe_intermediate_size": width}

    def cut(self, config: Config, layers: int) -> Config:
        """Keep the first layers and the draft's. DSPARK reads the last layers that are left."""
        ratios, depth = config["compress_ratios"], config["num_hidden_layers"]
        changes = {"compress_ratios": ratios[:layers] + ratios[depth:]}
        if read := config.get("dspark_target_layer_ids"):
            changes["dspark_target_layer_ids"] = list(range(layers))[-len(read) :]
        return changes

    def without_extras(self, config: Config) -> Config:
        return {name: value for name, value in config.items() if not name.startswith("vision_")}

    def draft(self, config: Config) -> str | None:
        return "DSPARK" if config.get("dspark_block_size") else super().draft(config)

    def pool_tokens(self, kv_tokens: int) -> int:
        """A prompt is found in the prefix cache only while its window's slots are not reused.

        Older releases size those as a share of the cache, so short prompts need a larger cache.
        """
        return max(min(16 * kv_tokens, kv_tokens + 2**22), 2**19)

    def prefix_flags(self, cached: Sequence[Load]) -> list[str]:
        """Each chunk of a prefill leaves a window in the cache, and the oldest are evicted first.

        By default, later releases have room for only a few for each request. The chunks of one
        long prefix would then evict the last window of another, without which that is not found.
        """
        if any(load.requests > 1 and load.tokens > _FEW_CHUNKS_TOKENS for load in cached):
            return [f"--swa-full-tokens-ratio {_WINDOW_SHARE}"]
        return []

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        notes = []
        if any(name.startswith("vision_") for name in whole.keys() - served.keys()):
            notes.append("The vision encoder is left out.")
        true, width = whole["moe_intermediate_size"] // tp, served["moe_intermediate_size"]
        if width != true:
            notes.append(f"The experts are {width} wide, not {true}, to fill whole FP8 blocks.")
        return notes

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """This family's KV is always in FP8."""
        hidden, q_rank, row = rank["hidden_size"], rank["q_lora_rank"], rank["head_dim"]
        heads, o_rank = rank["num_attention_heads"], rank["o_lora_rank"]
        depth, routed = rank["num_hidden_layers"], rank["n_routed_experts"]
        drafts = len(rank.get("dspark_target_layer_ids") or []) or 1
        layers = depth + drafts
        attention = hidden * (q_rank + row + rank["o_groups"] * o_rank) + q_rank * heads * row
        experts = depth * routed + drafts * (rank.get("dspark_n_routed_experts") or routed)
        shared = layers * (rank.get("n_shared_experts") or 0)
        expert = 3 * hidden * rank["moe_intermediate_size"]
        expert_bytes = _FP4_BYTES if features.has_fp4_experts(rank) else weight_bytes(rank)
        quantised = (layers * attention + shared * expert) * weight_bytes(rank)
        quantised += round(experts * expert * expert_bytes)
        owned = self.owned_ratios(rank)
        # The grouped output projection and the compressors stay bf16.
        plain = layers * heads * row * o_rank + len(owned) * 4 * hidden * row
        token_bytes = _WINDOW_SHARE * (layers * V4_FP8.token_bytes + owned.count(4) * _STATE_BYTES)
        token_bytes += sum((V4_FP8.token_bytes + INDEX_FP8.token_bytes) / ratio for ratio in owned)
        return quantised + 2 * plain + round(tokens * token_bytes)

    def owned_ratios(self, config: Config) -> list[int]:
        """Return the ratio of each layer that has a compressed cache of its own."""
        return [
            ratio for ratio in config["compress_ratios"][: config["num_hidden_layers"]] if ratio
        ]

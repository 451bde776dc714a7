"""DeepSeek-V3.2 and GLM-5 to 5.3: latent attention over the tokens that an indexer selects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.family import (
    FP8_WEIGHTS,
    Config,
    Family,
    block_width,
    check_latent_sizes,
    divided,
    weight_bytes,
)
from nsa_plugin.local_server.published_features import GLM_QUANTISATION, V32_CONTEXT

_BOTH: Config = {
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "quantization_config": FP8_WEIGHTS,
}
_V32: Config = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "vocab_size": 129280,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
    **V32_CONTEXT,
}
_GLM: Config = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "vocab_size": 154880,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 202752,
    "rope_scaling": None,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
_GLM_5_3: Config = GLM_QUANTISATION | {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "rope_theta": 8000000,
    # Layers 0, 1, 2, 6, 10 and so on select, 21 in all. The others reuse the last selection.
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
    "index_share_for_mtp_iteration": True,
}
"""What sets GLM-5.2 and 5.3 apart from GLM-5."""
_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
_WIDTHS = ("intermediate_size", "moe_intermediate_size")


class Dsa(Family):
    name = "DeepSeek-V3.2 and GLM-5"
    published: ClassVar[Mapping[str, Config]] = {
        "v32": _BOTH | _V32,
        "glm": _BOTH | _GLM,
        "glm-5.3": _BOTH | _GLM | _GLM_5_3,
    }
    backend = "dsa"
    has_rope: ClassVar[bool] = True
    """Whether a key has rotary channels."""

    def recognises(self, architecture: str, config: Config) -> bool:
        return architecture in _ARCHITECTURES

    def check(self, config: Config) -> None:
        check_latent_sizes(config)
        if self.has_rope or config.get("qk_rope_head_dim") != 0:
            fields.count(config, "qk_rope_head_dim")
        for name in (*_WIDTHS, "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"):
            fields.count(config, name)
        fields.optional_count(config, "first_k_dense_replace")
        fields.optional_list(config, "indexer_types", str)

    def share(self, config: Config, tp: int) -> Config:
        """The indexer, the latent ranks and the count of experts stay whole."""
        sizes, block = divided(config, tp, "num_attention_heads", *_WIDTHS), block_width(config)
        for name in _WIDTHS:
            if sizes[name] % block:
                raise ValueError(
                    f"--tp {tp} leaves a rank {sizes[name]} of {name}, which is not a whole "
                    f"number of the weights' {block}-wide FP8 blocks"
                )
        return sizes | {"num_key_value_heads": sizes["num_attention_heads"]}

    def attention_weights(self, rank: Config) -> int:
        """Return the parameters of one layer's attention and indexer."""
        hidden, q_rank = rank["hidden_size"], rank["q_lora_rank"]
        heads, value = rank["num_attention_heads"], rank["v_head_dim"]
        plain, rope = rank["qk_nope_head_dim"], rank["qk_rope_head_dim"]
        latent, index = rank["kv_lora_rank"], rank["index_head_dim"]
        return (
            hidden * (q_rank + latent + rope + heads * value + index)
            + q_rank * (heads * (plain + rope) + rank["index_n_heads"] * index)
            + latent * heads * (plain + value)
        )

    def token_bytes(self, rank: Config, fp8_kv: bool) -> int:
        """Return what a token takes in one layer's cache, with its index key."""
        latent = rank["kv_lora_rank"]
        # In FP8, every 128 channels share a scale of 4 bytes. Rotary channels stay bf16.
        latent_bytes = latent + latent // 32 if fp8_kv else 2 * latent
        return latent_bytes + 2 * rank["qk_rope_head_dim"] + _index_key_bytes(rank)

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        hidden, attention = rank["hidden_size"], self.attention_weights(rank)
        experts = rank["n_routed_experts"] + (rank.get("n_shared_experts") or 0)
        layers = rank["num_hidden_layers"] + 1
        dense = min(rank.get("first_k_dense_replace") or 0, rank["num_hidden_layers"])
        mlp_width = dense * rank["intermediate_size"]
        mlp_width += (layers - dense) * experts * rank["moe_intermediate_size"]
        weights = (layers * attention + 3 * hidden * mlp_width) * weight_bytes(rank)
        without_keys = (rank.get("indexer_types") or []).count("shared")
        cache = layers * self.token_bytes(rank, fp8_kv) - without_keys * _index_key_bytes(rank)
        return weights + tokens * cache


def _index_key_bytes(rank: Config) -> int:
    return rank["index_head_dim"] + 4

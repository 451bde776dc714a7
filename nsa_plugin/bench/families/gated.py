"""Hy4, Hy4-flash and GigaChat4: DeepSeek's sparse attention with a gate on its output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.dsa import Dsa
from nsa_plugin.bench.families.family import Config, divided, weight_bytes
from nsa_plugin.local_server import published_gated as models

_LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
_SECOND_HAND = "This shape is inferred from other projects' code, not read from the checkpoint."


class _Gated(Dsa):
    columns: ClassVar[tuple[str, ...]] = ("stock", "fast")
    oldest_sglang = "1.0.1"
    built_in: ClassVar[Config]
    """The flat config of the family's built-in model."""

    def recognises(self, architecture: str, config: Config) -> bool:
        return architecture in self.built_in["architectures"]

    def attention_weights(self, rank: Config) -> int:
        gate = rank["hidden_size"] * rank["num_attention_heads"] * rank["v_head_dim"]
        return super().attention_weights(rank) + gate

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        return [_SECOND_HAND] if whole.items() >= self.built_in.items() else []


class Hy4(_Gated):
    name, built_in = "Hy4", models.HY4
    published: ClassVar[Mapping[str, Config]] = {"hy4": models.HY4}


class Hy4Flash(_Gated):
    name, built_in = "Hy4-flash", models.HY4_FLASH
    published: ClassVar[Mapping[str, Config]] = {"hy4-flash": models.as_published(built_in)}
    least_layers = 3

    def check(self, config: Config) -> None:
        super().check(config)
        for name in ("swa_num_attention_heads", "routed_expert_hidden_size"):
            fields.count(config, name)

    def share(self, config: Config, tp: int) -> Config:
        """The window layers' heads are divided too."""
        return super().share(config, tp) | divided(config, tp, "swa_num_attention_heads")

    def without_extras(self, config: Config) -> Config:
        """SGLang makes Engram's tables only while it loads a checkpoint."""
        kept = {name: value for name, value in config.items() if name != "vision_config"}
        return kept | {"engram_layer_ids": []}

    def as_published(self, config: Config) -> Config:
        return models.as_published(config)

    def flags(self, config: Config) -> list[str]:
        """Every line of the cookbook has this."""
        return ["--cuda-graph-backend-prefill disabled"]

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """The routed experts work on a latent that is narrower than the hidden state."""
        narrower = rank["hidden_size"] - rank["routed_expert_hidden_size"]
        experts = rank["num_hidden_layers"] * rank["n_routed_experts"]
        saved = 3 * narrower * rank["moe_intermediate_size"] * experts * weight_bytes(rank)
        return super().layer_bytes(rank, tokens, fp8_kv) - saved

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        left_out = "The vision encoder, Engram and the DFLY draft are left out."
        return [*super().differences(whole, served, tp), left_out]


class GigaChat(_Gated):
    name, built_in = "GigaChat4", models.GIGACHAT
    published: ClassVar[Mapping[str, Config]] = {"gigachat4": models.GIGACHAT}
    least_layers = 4

    def check(self, config: Config) -> None:
        super().check(config)
        for name in (*_LINEAR_HEADS, "linear_key_head_dim", "linear_value_head_dim"):
            fields.count(config, name)
        if not fields.optional_list(config, "full_attention_layers", int):
            raise ValueError("the config must list its full_attention_layers")

    def share(self, config: Config, tp: int) -> Config:
        """Linear attention's heads are divided too."""
        return super().share(config, tp) | divided(config, tp, *_LINEAR_HEADS)

    def cut(self, config: Config, layers: int) -> Config:
        return {"full_attention_layers": [n for n in config["full_attention_layers"] if n < layers]}

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """A linear layer has its own projections in the place of sparse attention, and no KV."""
        rows = 2 * rank["linear_num_key_heads"] * rank["linear_key_head_dim"]
        rows += 3 * rank["linear_num_value_heads"] * rank["linear_value_head_dim"]
        change = (rows * rank["hidden_size"] - self.attention_weights(rank)) * weight_bytes(rank)
        change -= tokens * self.token_bytes(rank, fp8_kv)
        linear = rank["num_hidden_layers"] - len(rank["full_attention_layers"])
        return super().layer_bytes(rank, tokens, fp8_kv) + linear * change

"""What bench needs to know about a family of models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.loads import Load
from nsa_plugin.local_server.published_features import V32_QUANTISATION

Config = dict[str, Any]

COLUMNS = ("stock", "plugin", "fast", "deterministic")
FP8_WEIGHTS: Config = V32_QUANTISATION["quantization_config"]
_LATENT_SIZES = (
    "q_lora_rank",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "n_routed_experts",
    "moe_intermediate_size",
)


class Family(ABC):
    name: ClassVar[str]
    published: ClassVar[Mapping[str, Config]]
    """These are the built-in models' shapes, by the name that bench takes."""
    backend: ClassVar[str | None]
    """This is stock's name for the family's attention backend. It has none where SGLang adds the
    sparse attention to whichever backend is named."""
    columns: ClassVar[tuple[str, ...]] = COLUMNS
    """In the columns that are left out, nothing would run of what their names promise."""
    oldest_sglang: ClassVar[str] = "0"
    least_layers: ClassVar[int] = 1
    pads_heads: ClassVar[bool] = False
    """Whether stock pads a rank's heads only where it knows of other ranks."""
    has_fp4_experts: ClassVar[bool] = False
    """Whether bench can make the routed experts in FP4, where the config has them so."""
    is_host_bound: ClassVar[bool] = False
    """Whether the GPU waits so long for launches that its time is reported by default."""
    models_links: ClassVar[bool] = True
    """Whether every row of a prompt passes through every layer, as the model of links assumes."""

    @abstractmethod
    def recognises(self, architecture: str, config: Config) -> bool:
        """Say whether a model with sparse attention is of this family."""

    @abstractmethod
    def check(self, config: Config) -> None:
        """Raise `ValueError` unless the config has every field that the other methods read."""

    @abstractmethod
    def share(self, config: Config, tp: int) -> Config:
        """Return the sizes that tensor parallelism divides, but for the vocabulary."""

    @abstractmethod
    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """Estimate the weights and the KV cache of all layers, the draft's included."""

    def ranks_with_one_selection(self, whole: Config, tp: int) -> int:
        """Return how many of `tp` ranks make the same selection, and so can split its rows."""
        return tp

    def cut(self, config: Config, layers: int) -> Config:
        """Return the family's own fields that change when the model has fewer layers."""
        return {}

    def without_extras(self, config: Config) -> Config:
        """Adapt the parts that need the model's own tokenizer or image processor."""
        return config

    def as_published(self, config: Config) -> Config:
        """Return a flat config in the form that the family's checkpoints have."""
        return config

    def draft(self, config: Config) -> str | None:
        """Return SGLang's name for the speculative algorithm of the model's own draft."""
        return "EAGLE" if config.get("num_nextn_predict_layers") else None

    def pool_tokens(self, kv_tokens: int) -> int | None:
        """Return the KV cache's size for these loads, unless it should take what is free."""
        return None

    def flags(self, config: Config) -> list[str]:
        """Return the flags that every server of this family needs."""
        return []

    def prefix_flags(self, cached: Sequence[Load]) -> list[str]:
        """Return the flags with which the prefix cache can hold each of these loads."""
        return []

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        """Say how the config that is served differs from that of a true rank of `tp`."""
        return []


def check_latent_sizes(config: Config) -> None:
    """Raise `ValueError` unless the config has the sizes that DeepSeek and GLM all have."""
    for name in _LATENT_SIZES:
        fields.count(config, name)


def divided(config: Config, tp: int, *names: str) -> dict[str, int]:
    for name in names:
        if config[name] % tp:
            raise ValueError(f"--tp {tp} does not divide the model's {name}, {config[name]}")
    return {name: config[name] // tp for name in names}


def block_width(config: Config) -> int:
    """Return the width of the weights' FP8 blocks, which is 1 if they have none."""
    quantisation = fields.optional_object(config, "quantization_config")
    return max([1, *fields.optional_list(quantisation, "weight_block_size", int)])


def whole_blocks(width: int, block: int) -> int:
    """Return the nearest width that is a whole number of blocks."""
    return max(1, round(width / block)) * block


def weight_bytes(config: Config) -> int:
    return 1 if config.get("quantization_config") else 2

"""Qwen3.8-Flash-Next and Qwen4: linear attention, and in every fourth layer blocks of 4 tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.block_sparse import BlockSparse
from nsa_plugin.bench.families.family import Config, divided, weight_bytes
from nsa_plugin.local_server import published_block_sparse as models

_LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
_SIZES = (
    *_LINEAR_HEADS,
    "linear_key_head_dim",
    "linear_value_head_dim",
    "indexer_n_heads",
    "indexer_head_dim",
    "indexer_compress_ratio",
    "hc_count",
    "hc_lowrank",
    "num_experts",
)
_NGRAM_ROWS = 2**13
"""Each hash function gets about so many rows. The published table takes 95 GiB of host memory."""


class Qwen(BlockSparse):
    name = "Qwen3.8-Flash-Next and Qwen4"
    published: ClassVar[Mapping[str, Config]] = {
        "qwen3.8-flash-next": models.nested_for_text(models.QWEN_FLASH_NEXT),
        "qwen4": models.nested_for_text(models.QWEN4_INFERRED),
    }
    least_layers = 4
    widths = ("moe_intermediate_size", "shared_expert_intermediate_size")

    def recognises(self, architecture: str, config: Config) -> bool:
        return config.get("model_type") in models.QWEN_TYPES

    def check(self, config: Config) -> None:
        super().check(config)
        for name in _SIZES:
            fields.count(config, name)
        fields.optional_count(config, "mtp_num_hidden_layers")
        fields.optional_list(config, "ple_layer_ids", int)
        fields.one_for_each_layer(config, "layer_types", str, config["num_hidden_layers"])

    def share(self, config: Config, tp: int) -> Config:
        """The indexer and the mixing of residual streams are whole on every rank."""
        return super().share(config, tp) | divided(config, tp, *_LINEAR_HEADS)

    def cut(self, config: Config, layers: int) -> Config:
        """The layers with n-grams are counted from 1."""
        return {"ple_layer_ids": [n for n in config.get("ple_layer_ids") or () if n <= layers]}

    def without_extras(self, config: Config) -> Config:
        return super().without_extras(config) | {"ngram_vocab_size_base": _NGRAM_ROWS}

    def draft(self, config: Config) -> str | None:
        return "EAGLE" if config.get("mtp_num_hidden_layers") else None

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        notes = super().differences(whole, served, tp)
        if served.get("ple_layer_ids"):
            notes.append(f"The n-gram table is cut to {_NGRAM_ROWS:,} rows for each hash.")
        if whole.items() >= models.QWEN4_INFERRED.items():
            notes.append(
                "This shape is inferred, not published: it has Qwen3.5-35B-A3B's sizes, and is "
                "otherwise Qwen3.8-Flash-Next."
            )
        return notes

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        """The draft is one more sparse layer. Index keys are counted in bf16."""
        layers, linear = (
            rank["num_hidden_layers"] + 1,
            rank["layer_types"].count("linear_attention"),
        )
        heads = 3 * rank["num_attention_heads"] + 2 * rank["num_key_value_heads"]
        indexer = (rank["indexer_n_heads"] + 1) * rank["indexer_head_dim"]
        linear_rows = 2 * rank["linear_num_key_heads"] * rank["linear_key_head_dim"]
        linear_rows += 3 * rank["linear_num_value_heads"] * rank["linear_value_head_dim"]
        width = rank["num_experts"] * rank["moe_intermediate_size"]
        width += rank["shared_expert_intermediate_size"]
        rows = (layers - linear) * (heads * rank["head_dim"] + indexer) + linear * linear_rows
        rows += layers * (3 * width + 4 * rank["hc_count"] * rank["hc_lowrank"])
        index_key = 2 * rank["indexer_head_dim"] // rank["indexer_compress_ratio"]
        cache = (layers - linear) * (self.kv_bytes(rank, fp8_kv) + index_key)
        return rows * rank["hidden_size"] * weight_bytes(rank) + tokens * cache

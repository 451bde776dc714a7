"""MiniMax-M3 and M3.1: each KV head has an index head, which selects blocks of 128 tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.block_sparse import BlockSparse, divided_or_repeated
from nsa_plugin.bench.families.family import Config, weight_bytes
from nsa_plugin.local_server import published_block_sparse as models

_SPARSE, _INDEX_HEADS = "sparse_attention_config", "sparse_num_index_heads"
_BY_LAYER = ("sparse_attention_freq", "sparse_disable_index_value")


class MiniMax(BlockSparse):
    name = "MiniMax-M3"
    published: ClassVar[Mapping[str, Config]] = {
        "minimax-m3": models.nested_for_text(models.MINIMAX_M3),
        "minimax-m3.1": models.nested_for_text(
            models.MINIMAX_M31 | models.MINIMAX_M31_QUANTISATION
        ),
    }
    least_layers = 4  # the first three have no experts, and M3's no sparse attention
    widths = ("intermediate_size", "shared_intermediate_size", "dense_intermediate_size")

    def recognises(self, architecture: str, config: Config) -> bool:
        return architecture.startswith("MiniMaxM3Sparse")

    def check(self, config: Config) -> None:
        super().check(config)
        fields.count(config, "num_local_experts")
        sparse = fields.optional_object(config, _SPARSE)
        for name in (_INDEX_HEADS, "sparse_index_dim", "sparse_block_size"):
            fields.count(sparse, name)
        for holder, name in ((config, "moe_layer_freq"), *((sparse, name) for name in _BY_LAYER)):
            fields.one_for_each_layer(holder, name, int, config["num_hidden_layers"])

    def share(self, config: Config, tp: int) -> Config:
        index_heads = divided_or_repeated(config[_SPARSE], tp, _INDEX_HEADS)
        return super().share(config, tp) | {_SPARSE: config[_SPARSE] | index_heads}

    def ranks_with_one_selection(self, whole: Config, tp: int) -> int:
        return max(1, tp // whole[_SPARSE][_INDEX_HEADS])

    def cut(self, config: Config, layers: int) -> Config:
        kept = {name: config[_SPARSE][name][:layers] for name in _BY_LAYER}
        return {
            "moe_layer_freq": config["moe_layer_freq"][:layers],
            _SPARSE: config[_SPARSE] | kept,
        }

    def as_published(self, config: Config) -> Config:
        """SGLang has a config class only for the form with a vision encoder."""
        names = {name: models.MINIMAX_M3[name] for name in ("architectures", "model_type")}
        return super().as_published(config | names)

    def draft(self, config: Config) -> None:
        """Its drafts are checkpoints of their own."""

    def flags(self, config: Config) -> list[str]:
        """SGLang makes a page one block only beside FlashAttention 3."""
        return [f"--page-size {config[_SPARSE]['sparse_block_size']}"]

    def layer_bytes(self, rank: Config, tokens: int, fp8_kv: bool) -> int:
        depth, sparse = rank["num_hidden_layers"], rank[_SPARSE]
        selecting = sum(map(bool, sparse["sparse_attention_freq"]))
        routing = sum(map(bool, rank["moe_layer_freq"]))
        experts = rank["num_local_experts"] + (rank.get("n_shared_experts") or 0)
        heads = rank["num_attention_heads"] + rank["num_key_value_heads"]
        rows = depth * 2 * heads * rank["head_dim"]
        rows += selecting * (sparse[_INDEX_HEADS] + 1) * sparse["sparse_index_dim"]
        rows += routing * 3 * experts * rank["intermediate_size"]
        rows += (depth - routing) * 3 * rank["dense_intermediate_size"]
        index_key = sparse["sparse_index_dim"] * (1 if fp8_kv else 2)
        cache = depth * self.kv_bytes(rank, fp8_kv) + selecting * index_key
        return rows * rank["hidden_size"] * weight_bytes(rank) + tokens * cache

"""What MiniMax and Qwen share: grouped-query attention over the blocks that an indexer selects."""

from __future__ import annotations

from typing import ClassVar

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.family import Config, Family, block_width, divided, whole_blocks
from nsa_plugin.local_server.published_block_sparse import nested_for_text

_SPARE_TOKENS = 32768
"""The scheduler admits a chunk only while the cache has room for it and for later replies."""
_VISION_FIELDS = ("vision_config", "image_token_id", "video_token_id")


class BlockSparse(Family):
    backend = None
    columns = ("stock", "fast")
    oldest_sglang = "1.0.1"
    widths: ClassVar[tuple[str, ...]]
    """These fields are the widths of its MLPs, and the routed experts' comes first."""

    def check(self, config: Config) -> None:
        for name in ("num_key_value_heads", "head_dim", *self.widths):
            fields.count(config, name)

    def share(self, config: Config, tp: int) -> Config:
        """Where there are more ranks than KV heads, several ranks hold the same one."""
        sizes = divided(config, tp, "num_attention_heads", *self.widths)
        sizes |= {name: whole_blocks(sizes[name], block_width(config)) for name in self.widths}
        return sizes | divided_or_repeated(config, tp, "num_key_value_heads")

    def without_extras(self, config: Config) -> Config:
        return {name: value for name, value in config.items() if name not in _VISION_FIELDS}

    def as_published(self, config: Config) -> Config:
        return nested_for_text(config)

    def pool_tokens(self, kv_tokens: int) -> int:
        return kv_tokens + _SPARE_TOKENS

    def differences(self, whole: Config, served: Config, tp: int) -> list[str]:
        notes = ["The vision encoder is left out."]
        true, width = whole[self.widths[0]] // tp, served[self.widths[0]]
        if width != true:
            notes.append(f"The experts are {width} wide, not {true}, to fill whole FP8 blocks.")
        return notes

    def kv_bytes(self, rank: Config, fp8_kv: bool) -> int:
        """Return what a token's keys and values take in one layer."""
        return 2 * rank["num_key_value_heads"] * rank["head_dim"] * (1 if fp8_kv else 2)


def divided_or_repeated(config: Config, tp: int, name: str) -> dict[str, int]:
    return {name: 1} if tp % config[name] == 0 else divided(config, tp, name)

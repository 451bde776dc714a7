"""The model families whose ranks bench can build."""

from __future__ import annotations

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.dsa import Dsa
from nsa_plugin.bench.families.family import Config, Family
from nsa_plugin.bench.families.glm_flash import GlmFlash
from nsa_plugin.bench.families.minimax import MiniMax
from nsa_plugin.bench.families.qwen import Qwen
from nsa_plugin.bench.families.v4 import V4
from nsa_plugin.bench.families.v41 import V41

FAMILIES: tuple[Family, ...] = (Dsa(), GlmFlash(), V4(), V41(), MiniMax(), Qwen())
_INDEXER_FIELDS = ("index_topk", "sparse_attention_config", "indexer_budget")


def family_of(config: Config) -> Family:
    """Return a model's family, or raise `ValueError` with the reason why it has none."""
    names = fields.optional_list(config, "architectures", str)
    name = names[0] if names else "a model with no architecture"
    if not any(map(config.get, _INDEXER_FIELDS)):
        lacking = ", ".join(_INDEXER_FIELDS)
        raise ValueError(f"{name} has no sparse attention: its config lacks {lacking}")
    for family in FAMILIES:
        if family.recognises(name, config):
            return family
    known = ", ".join(family.name for family in FAMILIES)
    raise ValueError(f"bench cannot yet split {name}, only {known}")

"""The model families whose ranks bench can build."""

from __future__ import annotations

from nsa_plugin.bench import fields
from nsa_plugin.bench.families.dsa import Dsa
from nsa_plugin.bench.families.family import Config, Family
from nsa_plugin.bench.families.glm_flash import GlmFlash
from nsa_plugin.bench.families.v4 import V4
from nsa_plugin.bench.families.v41 import V41

FAMILIES: tuple[Family, ...] = (Dsa(), GlmFlash(), V4(), V41())


def family_of(config: Config) -> Family:
    """Return a model's family, or raise `ValueError` with the reason why it has none."""
    names = fields.optional_list(config, "architectures", str)
    name = names[0] if names else "a model with no architecture"
    if not config.get("index_topk"):
        raise ValueError(f"{name} has no sparse attention: its config lacks index_topk")
    for family in FAMILIES:
        if family.recognises(name, config):
            return family
    known = ", ".join(family.name for family in FAMILIES)
    raise ValueError(f"bench cannot yet split {name}, only {known}")

"""The features of this package, for a family to list."""

from __future__ import annotations

from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.invariant.expert_tiles import ExpertTiles
from nsa_plugin.serving.invariant.fp4_experts import Fp4Experts
from nsa_plugin.serving.invariant.products import Fp8Products, Products
from nsa_plugin.serving.invariant.rows import LogSoftmax, Norms

INVARIANT_OPS: tuple[type[Feature], ...] = (
    Products,
    Fp8Products,
    ExpertTiles,
    Fp4Experts,
    Norms,
    LogSoftmax,
)

"""What the features of this package have in common, and what they need to know of the weights."""

from __future__ import annotations

from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import flags


class InvariantOp(Feature):
    """It replaces an op for the whole process, so the target's serves the draft too.

    No switch turns it off, since that would change the bits.
    """

    switch = None

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return launch.deterministic and not launch.is_draft


def fp8_block(launch: Launch) -> tuple[int, ...]:
    """Return the size of the blocks of FP8 weights that share a scale, if the model has any."""
    quantisation = getattr(launch.config, "quantization_config", None) or {}
    return tuple(quantisation.get("weight_block_size") or ())


def has_fp4_experts(launch: Launch) -> bool:
    """SGLang can also turn them into FP8 as it loads them."""
    is_published_so = getattr(launch.model_config, "is_fp4_experts", False)
    return bool(is_published_so and fp8_block(launch)) and not flags.is_on(
        "SGLANG_DSV4_FP4_DEQUANT"
    )

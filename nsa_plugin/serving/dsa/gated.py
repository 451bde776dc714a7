"""Hy4, Hy4-flash and GigaChat4: DeepSeek's sparse attention with a gate on its output."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.output_gate import OutputGate
from nsa_plugin.serving.dsa.attention.sinks import SINCE, DecodeSinks, PrefillSinks
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.family import DsaFamily
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.dsa.metadata.slots import SlotGathering
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.router import Float32Router
from nsa_plugin.serving.feature import Report, refuse_determinism
from nsa_plugin.serving.launch import Conflict, Launch, sglang_before
from nsa_plugin.serving.stock.protocols import ModelConfig


def _drafts_other_than(*tested: str) -> Conflict:
    """No model has a test with DFLY, which SGLang 1.0.1 cannot start."""

    def untested(launch: Launch) -> str | None:
        draft = launch.flags.speculative_algorithm
        if draft is None or draft in tested:
            return None
        return f"the fast path has not been tested with this model and a draft by {draft}"

    return untested


def _untested_cache(launch: Launch) -> str | None:
    """Only GigaChat4 can have one. SGLang refuses it to a model with sinks."""
    if not launch.flags.kv_cache_dtype.startswith("fp8"):
        return None
    return "the fast path has not been tested with this model and an FP8 cache"


class _GatedFamily(DsaFamily):
    architecture: ClassVar[str]
    """The names of the target's and the draft's architectures begin so."""
    conflicts: ClassVar[tuple[Conflict, ...]] = (
        *DsaFamily.conflicts,
        sglang_before(SINCE),
        _untested_cache,
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        name = model_config.hf_config.architectures[0]
        return name.startswith(self.architecture) and super().recognises(model_config)

    def check(self, launch: Launch) -> None:
        if launch.deterministic:
            refuse_determinism(f"it has not been tested with {self.models}")
        super().check(launch)


class Hy4Family(_GatedFamily):
    models, architecture = "Hy4", "HYV4ForCausalLM"
    conflicts = (*_GatedFamily.conflicts, _drafts_other_than("EAGLE"))
    features = (PrefillSinks, DecodeSinks, OutputGate, Float32Router, *DsaFamily.features)


class GigaChatModel(DsaModel):
    """Three layers in four have linear attention, at which SGLang breaks its prefill graphs."""

    has_eager_layers = True


class GigaChatFamily(_GatedFamily):
    """Its gate is a hook on the output projection, which we call as stock does."""

    models, architecture = "GigaChat4", "GigaChat4ForCausalLM"
    model = GigaChatModel
    conflicts = (*_GatedFamily.conflicts, _drafts_other_than("EAGLE", "DFLASH"))


class Hy4FlashModel(DsaModel):
    """Most layers attend to a window, with more heads than those that select."""

    @cached_property
    def window_layers(self) -> frozenset[int]:
        kinds = enumerate(self.runner.model_config.hf_text_config.layer_types)
        return frozenset(layer for layer, kind in kinds if kind == "sliding_attention")

    @property
    def head_counts(self) -> set[int]:
        config, heads = self.runner.model_config.hf_text_config, self.shape.heads
        return {heads, heads * config.swa_num_attention_heads // config.num_attention_heads}


class Hy4FlashFamily(_GatedFamily):
    models, architecture = "Hy4-flash", "HYV4FlashForConditionalGeneration"
    model = Hy4FlashModel
    conflicts = (*_GatedFamily.conflicts, _drafts_other_than())
    features = (
        ReplayMetadata,
        SlotGathering,
        PrefillSinks,
        DecodeSinks,
        GatheredPrefill,
        GatheredDecode,
        SplitAttention,
    )
    left_to_stock = (
        Report.left("the indexer and its top-k", "the model has an indexer of its own"),
        Report.left("masked prefill attention", "most layers attend to a short window"),
    )

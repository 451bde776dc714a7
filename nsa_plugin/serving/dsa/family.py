"""DeepSeek-V3.2 and GLM, and GLM-5.3-Flash, whose indexer pools its keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.in_graphs import AttentionInGraphs
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
from nsa_plugin.serving.dsa.attention.parts import AttentionInParts
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.attention.store import Fp8Store
from nsa_plugin.serving.dsa.deterministic import Deterministic
from nsa_plugin.serving.dsa.graphs import LargeGraphs, ScoreBudget
from nsa_plugin.serving.dsa.indexer.in_graphs import ProjectionsInGraphs
from nsa_plugin.serving.dsa.indexer.one_stream import OneStreamInPrefill
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.indexer.paged import PagedIndexer
from nsa_plugin.serving.dsa.indexer.pairs import PairedScores
from nsa_plugin.serving.dsa.indexer.pooled import SINCE, SplitPooledIndexer
from nsa_plugin.serving.dsa.indexer.projections import FusedProjections
from nsa_plugin.serving.dsa.indexer.split import SplitIndexer
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode, TopkPrefill
from nsa_plugin.serving.dsa.metadata.draft import DraftMetadata
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.dsa.metadata.seams import REFRESH
from nsa_plugin.serving.dsa.metadata.slots import SlotGathering
from nsa_plugin.serving.dsa.metadata.watch import DsaMetadataWatcher
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.family import Family
from nsa_plugin.serving.feature import Feature, Report, refuse_determinism
from nsa_plugin.serving.invariant.features import INVARIANT_OPS
from nsa_plugin.serving.invariant.launch import settle
from nsa_plugin.serving.launch import (
    CONTEXT_PARALLELISM,
    HISPARSE,
    UNSEEN_BATCHES,
    Conflict,
    Launch,
    not_bfloat16,
    sglang_before,
)
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.protocols import ModelConfig
from nsa_plugin.serving.stock.seam import fields, first_misfit, overrides

if TYPE_CHECKING:
    from nsa_plugin.verify.replays import ReplayVerifier

_TESTED = ("DeepseekV3", "GlmMoeDsa", "Glm5Next", "HYV4ForCausalLM", "HYV4Flash", "GigaChat4")
"""The architectures that have a test begin so, as do their drafts'. SGLang serves more on this
backend, with layers that share KV or gate their indexers."""
_NOT_SERVED = ("Dots3Note",)
"""Its window layers need another backend."""


def _text_architecture(model_config: ModelConfig) -> str:
    """A model with vision may have the architecture of another outside its text config."""
    inner = getattr(model_config.hf_text_config, "architectures", None)
    return (inner or model_config.hf_config.architectures)[0]


def _untested(launch: Launch) -> str | None:
    name = _text_architecture(launch.model_config)
    return None if name.startswith(_TESTED) else f"the fast path has not been tested with {name}"


class DsaFamily(Family):
    models = "DeepSeek-V3.2, GLM-5 to 5.3"
    backend_names, draft_factories = stock.BACKEND_NAMES, stock.DRAFT_FACTORIES
    model = DsaModel
    seams = (
        stock.BACKEND_CLASS,
        stock.DRAFT_BACKEND_CLASS,
        stock.PREFILL_CP,
        context.ATTENTION_BACKEND,
        REFRESH,
        *fields(
            stock.BACKEND,
            "req_to_token, forward_metadata, dsa_index_topk, use_fused_topk, use_mha, "
            "speculative_num_steps, speculative_step_id",
            "Every batch and its route are made from them.",
        ),
        *fields(stock.DRAFT_BACKEND, "attn_backends", "It has the steps' backends."),
        overrides(f"{stock.BACKEND}.init_forward_metadata", "forward_batch", "A batch begins."),
        *(
            overrides(
                f"{stock.BACKEND}.{name}",
                "q, k, v, layer, forward_batch, ...",
                "It tells us the layer, which stock does not pass on to its kernels.",
            )
            for name in ("forward_decode", "forward_extend")
        ),
    )
    conflicts: ClassVar[tuple[Conflict, ...]] = (
        _untested,
        not_bfloat16,
        CONTEXT_PARALLELISM,
        HISPARSE,
        UNSEEN_BATCHES,
    )
    features: ClassVar[tuple[type[Feature], ...]] = (
        ReplayMetadata,
        DraftMetadata,
        SlotGathering,
        MaskedPrefill,
        GatheredPrefill,
        AttentionInGraphs,
        GatheredDecode,
        AttentionInParts,
        Fp8Store,
        FusedProjections,
        OneStreamInPrefill,
        TopkPrefill,
        TopkDecode,
        PagedIndexer,
        ProjectionsInGraphs,
        Overlap,
        PairedScores,
        ScoreBudget,
        LargeGraphs,
        SplitIndexer,
        SplitAttention,
        Deterministic,
        *INVARIANT_OPS,
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        is_served = not model_config.hf_config.architectures[0].startswith(_NOT_SERVED)
        return is_served and stock.IS_DSA(model_config.hf_config)

    def check(self, launch: Launch) -> None:
        super().check(settle(launch) if launch.deterministic else launch)

    def foreign(self, backend: Any) -> str | None:
        if type(backend) not in (stock.BACKEND_CLASS.get(), stock.DRAFT_BACKEND_CLASS.get()):
            return f"it is a {type(backend).__name__}"
        first = steps_of(backend)[0]
        if getattr(first, "dsa_index_kpool", 1) > 1 and SplitPooledIndexer not in self.features:
            return "its index keys are pooled"
        return stock.foreign_layout(first)

    def take_over(self, backend: Any, model: DsaModel) -> None:
        from nsa_plugin.serving.dsa.backend import PluginDraftBackend, PluginDsaBackend

        steps, drafts = steps_of(backend), model.get(DraftMetadata)
        has_steps = backend is not steps[0]
        for step in steps:
            changes.subclass(step, PluginDsaBackend).setup(model, not has_steps or bool(drafts))
        if has_steps and drafts:
            changes.subclass(backend, PluginDraftBackend).setup(drafts)

    def audit(self, backend: Any, verifier: ReplayVerifier) -> DsaMetadataWatcher | None:
        """The reference follows the same bodies of stock's as our refresh does."""
        first = steps_of(backend)[0]
        seams = ReplayMetadata.seams + (() if backend is first else DraftMetadata.seams)
        if ReplayMetadata not in self.features or first_misfit(seams):
            return None
        is_ours = getattr(first, "graphs", None) is not None
        return DsaMetadataWatcher(verifier, backend, strict=is_ours)


class PooledKeysFamily(DsaFamily):
    """Its indexer is of another class, and its metadata has more fields."""

    models = "GLM-5.3-Flash"
    conflicts = (*DsaFamily.conflicts, sglang_before(SINCE))
    features = (
        MaskedPrefill,
        GatheredPrefill,
        GatheredDecode,
        SplitPooledIndexer,
        SplitAttention,
    )
    left_to_stock = (
        Report.left("all metadata", "the model pools its index keys"),
        Report.left("the indexer's projections", "the model pools its index keys"),
        Report.left("top-k", "stock's also expands the pooled keys to tokens, in the same launch"),
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        pool = getattr(model_config.hf_config, "index_kpool", None) or 1
        return pool > 1 and super().recognises(model_config)

    def check(self, launch: Launch) -> None:
        if launch.deterministic:
            refuse_determinism("with pooled index keys top-k is stock's, whose order varies by run")
        super().check(launch)

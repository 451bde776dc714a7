"""DeepSeek-V4, and V4.1, whose compressor stays stock's."""

from __future__ import annotations

from typing import Any, ClassVar

from nsa_plugin.serving.family import Family
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.invariant.features import INVARIANT_OPS
from nsa_plugin.serving.invariant.launch import settle
from nsa_plugin.serving.launch import (
    CONTEXT_PARALLELISM,
    HISPARSE,
    UNSEEN_BATCHES,
    Launch,
    not_bfloat16,
)
from nsa_plugin.serving.stock import changes, drafts, release
from nsa_plugin.serving.stock.protocols import ModelConfig
from nsa_plugin.serving.stock.seam import overrides
from nsa_plugin.serving.v4 import stock
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.compressor import Compressor
from nsa_plugin.serving.v4.costs import INDEXED_RATIO
from nsa_plugin.serving.v4.deterministic import MHC_SWITCHES, Deterministic
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs
from nsa_plugin.serving.v4.graphs import EagerImages, V4Graphs, V41Graphs
from nsa_plugin.serving.v4.indexer.decode import TopkDecode
from nsa_plugin.serving.v4.indexer.paged import PagedIndexer
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.indexer.split import SplitIndexer
from nsa_plugin.serving.v4.metadata.rejected import RejectedDrafts
from nsa_plugin.serving.v4.metadata.replay import ReplayMetadata
from nsa_plugin.serving.v4.metadata.v41 import V41Metadata
from nsa_plugin.serving.v4.model import V4Model, V41Model
from nsa_plugin.serving.v4.own_heads import OwnHeadsInGraphs
from nsa_plugin.serving.v4.padding import PaddingInGraphs
from nsa_plugin.serving.v4.tail_rows import TailRowsInGraphs
from nsa_plugin.serving.v4.v41_deterministic import (
    V41_SWITCHES,
    V41Deterministic,
    without_bounded_replay,
)
from nsa_plugin.serving.v4.v41_indexer.decode import Fp4Decode
from nsa_plugin.serving.v4.v41_indexer.in_graphs import SelectionInGraphs
from nsa_plugin.serving.v4.v41_indexer.prefill import Fp4Prefill
from nsa_plugin.serving.v4.v41_indexer.split import Fp4Split


class _WindowFamily(Family):
    """Both models attend to a window and to compressed tokens, on one backend."""

    backend_names, draft_factories = stock.BACKEND_NAMES, stock.DRAFT_FACTORIES
    model = V4Model
    seams = (
        stock.BACKEND_CLASS,
        stock.DRAFT_BACKEND_CLASS,
        overrides(
            f"{stock.BACKEND}._build_forward_metadata",
            "forward_batch, ...",
            "A batch begins outside decode graphs, and a prefill's route is made.",
        ),
        *(
            overrides(
                f"{owner}.init_forward_metadata_out_graph",
                "forward_batch, in_capture",
                "A batch begins in a decode graph.",
            )
            for owner in (stock.BACKEND, stock.DRAFT_BACKEND)
        ),
    )
    conflicts = (not_bfloat16, CONTEXT_PARALLELISM, HISPARSE, UNSEEN_BATCHES)

    def foreign(self, backend: Any) -> str | None:
        known = (stock.BACKEND_CLASS.get(), stock.DRAFT_BACKEND_CLASS.get())
        return None if type(backend) in known else f"it is a {type(backend).__name__}"

    def take_over(self, backend: Any, model: V4Model) -> None:
        from nsa_plugin.serving.v4.backend import PluginV4Backend, PluginV4DraftBackend

        steps = drafts.steps_of(backend)
        for step in steps:
            changes.subclass(step, PluginV4Backend).setup(model)
        if backend is not steps[0]:
            changes.subclass(backend, PluginV4DraftBackend).setup(model)


class V4Family(_WindowFamily):
    models = "DeepSeek-V4"
    features: ClassVar[tuple[type[Feature], ...]] = (
        Compressor,
        WindowPrefill,
        WindowDecode,
        AttentionInGraphs,
        PrefillSelection,
        PagedIndexer,
        TopkDecode,
        SplitIndexer,
        ReplayMetadata,
        RejectedDrafts,
        EagerImages,
        V4Graphs,
        Deterministic,
        *INVARIANT_OPS,
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        return stock.IS_V4(model_config.hf_config)

    def check(self, launch: Launch) -> None:
        flags = launch.flags
        if flags.speculative_adaptive and not drafts.ADAPTIVE_STEPS.misfit():
            most = drafts.max_adaptive_tokens(flags)
            _require_draft_depth(most, f"--speculative-adaptive may draft {most} tokens")
        _require_draft_depth(flags.speculative_num_draft_tokens)
        if launch.deterministic:
            launch = settle(launch, MHC_SWITCHES)
        super().check(launch)

    def take_over(self, backend: Any, model: V4Model) -> None:
        _require_draft_depth(backend.speculative_num_draft_tokens)
        super().take_over(backend, model)


class V41Family(_WindowFamily):
    models, model = "DeepSeek-V4.1", V41Model
    features = (
        WindowPrefill,
        WindowDecode,
        AttentionInGraphs,
        OwnHeadsInGraphs,
        TailRowsInGraphs,
        Fp4Prefill,
        Fp4Decode,
        SelectionInGraphs,
        Fp4Split,
        V41Metadata,
        PaddingInGraphs,
        EagerImages,
        V41Graphs,
        V41Deterministic,
        *INVARIANT_OPS,
    )
    left_to_stock = (Report.left("the compressor", "we have none for ratios 1 and 2"),)

    def recognises(self, model_config: ModelConfig) -> bool:
        """V4.1 has no layer of the ratio at which V4's indexer selects."""
        config = model_config.hf_config
        return stock.IS_V4(config) and INDEXED_RATIO not in getattr(config, "compress_ratios", ())

    def check(self, launch: Launch) -> None:
        if launch.deterministic:
            launch = settle(without_bounded_replay(launch), V41_SWITCHES)
        super().check(launch)


def _require_draft_depth(draft_tokens: int | None, source: str = "") -> None:
    limit = stock.draft_limit()
    if draft_tokens and draft_tokens > limit.tokens:
        source = source or f"--speculative-num-draft-tokens is {draft_tokens}"
        raise ValueError(
            f"{source}, but nsa_plugin serves DeepSeek-V4 "
            f"on SGLang {release.SGLANG} with at most {limit.tokens}: {limit.reason}"
        )

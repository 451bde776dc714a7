"""The fast features for DeepSeek-V4 and V4.1, and how a model gets them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nsa_plugin.serving import feature
from nsa_plugin.serving.family import refuse_determinism
from nsa_plugin.serving.feature import FastFeature, FastPath
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.parallel import attention_group
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.deterministic import Deterministic
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection, SplitIndexer
from nsa_plugin.serving.v4.indexer.topk import TopkDecode
from nsa_plugin.serving.v4.metadata.rejected import RejectedDrafts
from nsa_plugin.serving.v4.metadata.replay import ReplayMetadata
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST
from nsa_plugin.serving.v4.v41_graphs import AttentionInGraphs, PaddingInGraphs
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

FEATURES: tuple[type[FastFeature[V4Model]], ...] = (
    WindowPrefill,
    WindowDecode,
    PrefillSelection,
    AttentionInGraphs,
    PaddingInGraphs,
    TopkDecode,
    SplitIndexer,
    ReplayMetadata,
    RejectedDrafts,
    Deterministic,
)
"""Each comes after those that it needs."""


def require_seams(config: HfConfig, settings: Settings, deterministic: bool) -> None:
    parts = feature.parts_of(settings.fast, deterministic)
    feature.require_seams(FEATURES, config, parts, feature.switch_of(deterministic))


def start(
    backend: object, runner: ModelRunner, settings: Settings, watcher: GraphWatcher | None
) -> FastPath[V4Model]:
    """Choose one model's features, see that its ranks agree, and install them."""
    deterministic = flags.is_deterministic()
    require_seams(runner.model_config.hf_config, settings, deterministic)
    group = attention_group(settings.imitated_ranks)
    model = V4Model(backend, runner, deterministic, group, watcher)
    fast = FastPath(model, FEATURES, feature.parts_of(settings.fast, deterministic))
    if obstacle := fast.obstacles.get(Deterministic):
        refuse_determinism(obstacle)
    agreement.agree(fast, settings, {})
    FAST.put(runner, fast)
    fast.install(warm_up=model.device.type == "cuda")
    return fast

"""The fast features for DeepSeek-V3.2 and GLM, and how a model and its backends get them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs

from nsa_plugin.serving import feature
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
from nsa_plugin.serving.dsa.attention.parts import AttentionInParts
from nsa_plugin.serving.dsa.attention.split import SplitAttention
from nsa_plugin.serving.dsa.attention.store import Fp8Store
from nsa_plugin.serving.dsa.backend import PluginAttentionBackend
from nsa_plugin.serving.dsa.deterministic import Deterministic
from nsa_plugin.serving.dsa.indexer.front import IndexerFront
from nsa_plugin.serving.dsa.indexer.graph_front import GraphFront
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from nsa_plugin.serving.dsa.indexer.pairs import PairedScores
from nsa_plugin.serving.dsa.indexer.pooled import SplitPooledIndexer
from nsa_plugin.serving.dsa.indexer.prefill import ScoreBudget, SplitIndexer, TopkPrefill
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode
from nsa_plugin.serving.dsa.metadata.backend import PluginBackend
from nsa_plugin.serving.dsa.metadata.features import COUNTING
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.family import refuse_determinism
from nsa_plugin.serving.feature import FastFeature, FastPath, Feature
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.parallel import attention_group
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

FEATURES: tuple[type[FastFeature[DsaModel]], ...] = (
    MaskedPrefill,
    GatheredPrefill,
    GatheredDecode,
    AttentionInParts,
    Fp8Store,
    IndexerFront,
    GraphFront,
    TopkPrefill,
    TopkDecode,
    Overlap,
    PairedScores,
    ScoreBudget,
    SplitIndexer,
    SplitAttention,
    Deterministic,
)
"""Each comes after those that it needs."""
POOLED_FEATURES: tuple[type[FastFeature[DsaModel]], ...] = (
    MaskedPrefill,
    GatheredPrefill,
    GatheredDecode,
    SplitPooledIndexer,
    SplitAttention,
)
"""A model that pools its index keys has an indexer of another class, and gets these."""


class PluginFastBackend(PluginAttentionBackend, PluginBackend):
    """Our attention and top-k, with our replay metadata."""


def require_seams(config: HfConfig, settings: Settings, deterministic: bool) -> None:
    switch = feature.switch_of(deterministic)
    Feature("its backend", COUNTING).require(switch)
    features = POOLED_FEATURES if stock.config_pools_keys(config) else FEATURES
    feature.require_seams(features, config, feature.parts_of(settings.fast, deterministic), switch)


def start(
    backend: Any, runner: ModelRunner, settings: Settings, watcher: GraphWatcher | None
) -> FastPath[DsaModel]:
    """Choose one model's features, see that its ranks agree, and change its layers."""
    deterministic = flags.is_deterministic()
    require_seams(runner.model_config.hf_config, settings, deterministic)
    group = attention_group(settings.imitated_ranks)
    model = DsaModel(backend, runner, deterministic, group, watcher)
    features = POOLED_FEATURES if model.pools_keys else FEATURES
    fast = FastPath(model, features, feature.parts_of(settings.fast, deterministic))
    if obstacle := fast.obstacles.get(Deterministic):
        refuse_determinism(obstacle)
    agreement.agree(fast, settings, _route_switches(backend))
    fast.install(warm_up=model.device.type == "cuda")
    return fast


def take_over(backend: object, fast: FastPath[DsaModel]) -> None:
    """`backend` is one of the model's, or one draft step's."""
    has_our_metadata = isinstance(backend, PluginBackend)
    cls = PluginFastBackend if has_our_metadata else PluginAttentionBackend
    changes.subclass(backend, cls).setup_fast(fast)


def _route_switches(backend: Any) -> dict[str, str]:
    """Return those of SGLang's variables that a rank's routes depend on."""
    dense_limit = envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD
    return {
        "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": str(dense_limit.get()),
        "SGLANG_DSA_FUSE_TOPK": str(backend.use_fused_topk),
    }

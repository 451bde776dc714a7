"""The fast features for DeepSeek-V3.2 and GLM, and how a model and its backends get them."""

from __future__ import annotations

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs

from nsa_plugin.serving import feature
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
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
from nsa_plugin.serving.feature import DETERMINISTIC, FastFeature, FastPath, Feature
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
    switch = DETERMINISTIC if deterministic else "NSA_PLUGIN_FAST"
    Feature("its backend", COUNTING).require(switch)
    features = POOLED_FEATURES if stock.config_pools_keys(config) else FEATURES
    feature.require_seams(features, config, _parts(settings, deterministic), switch)


def start(
    backend: Any, runner: ModelRunner, settings: Settings, watcher: GraphWatcher | None
) -> FastPath[DsaModel]:
    """Choose one model's features, see that its ranks agree, and change its layers."""
    deterministic = flags.is_deterministic()
    require_seams(runner.model_config.hf_config, settings, deterministic)
    group = attention_group(settings.imitated_ranks)
    model = DsaModel(backend, runner, deterministic, group, watcher)
    features = POOLED_FEATURES if model.pools_keys else FEATURES
    fast = FastPath(model, features, _parts(settings, deterministic))
    if obstacle := fast.obstacles.get(Deterministic):
        refuse_determinism(obstacle)
    if group:
        splits = any(each.part == "split" for each in fast.active.values())
        group.agree("draft" if model.is_draft else "target", _facts(fast, settings), splits)
        if splits:
            group.connect(model.device)
    fast.install(warm_up=model.device.type == "cuda")
    return fast


def take_over(backend: object, fast: FastPath[DsaModel]) -> None:
    """`backend` is one of the model's, or one draft step's."""
    has_our_metadata = isinstance(backend, PluginBackend)
    cls = PluginFastBackend if has_our_metadata else PluginAttentionBackend
    changes.subclass(backend, cls).setup_fast(fast)


def _parts(settings: Settings, deterministic: bool) -> frozenset[str]:
    """Deterministic inference needs all our kernels. It splits too, unless told otherwise."""
    if not deterministic:
        return settings.fast
    return (settings.fast or frozenset(["split"])) | {
        "prefill",
        "decode",
        "indexer",
        Deterministic.part,
    }


def _facts(fast: FastPath[DsaModel], settings: Settings) -> dict[str, str]:
    """Return what a rank's routes depend on, besides the batch."""
    dense_limit = envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD
    return {
        "NSA_PLUGIN_FAST": ",".join(sorted(settings.fast)),
        "NSA_PLUGIN_VERIFY": "on" if settings.verify_every else "off",
        "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": str(dense_limit.get()),
        "SGLANG_DSA_FUSE_TOPK": str(fast.model.backend.use_fused_topk),
        "the GPU": f"{fast.model.card.name} with {fast.model.card.processors} multiprocessors",
        "the plugin's version": version("nsa-plugin"),
        "SGLang's version": version("sglang"),
        "the list of active features": ", ".join(each.name for each in fast.active.values()),
    }

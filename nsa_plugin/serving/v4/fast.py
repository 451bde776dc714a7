"""The fast features for DeepSeek-V4 and V4.1, and how a model and its backends get them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nsa_plugin.serving import feature
from nsa_plugin.serving.feature import FastFeature, FastPath
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

FEATURES: tuple[type[FastFeature[V4Model]], ...] = (WindowPrefill, WindowDecode)


def require_seams(config: HfConfig, settings: Settings) -> None:
    feature.require_seams(FEATURES, config, settings.fast, "NSA_PLUGIN_FAST")


def start(
    backend: object, runner: ModelRunner, settings: Settings, watcher: GraphWatcher | None
) -> FastPath[V4Model]:
    require_seams(runner.model_config.hf_config, settings)
    model = V4Model(backend, runner, watcher)
    fast = FastPath(model, FEATURES, settings.fast)
    fast.install(warm_up=model.device.type == "cuda")
    return fast


def take_over(backend: object, fast: FastPath[V4Model]) -> None:
    if prefill := fast.get(WindowPrefill):
        prefill.redirect(backend)

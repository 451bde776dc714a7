"""What the fast features know of one loaded DeepSeek-V4 or V4.1, the target or the draft."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.protocols import ModelRunner
from nsa_plugin.serving.verifier.spot_checks import SpotChecks

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher


class V4Model:
    deterministic = False

    def __init__(self, backend: Any, runner: ModelRunner, watcher: GraphWatcher | None) -> None:
        """`backend` is the model's first."""
        self.backend, self.runner = backend, runner
        self.config, self.flags = runner.model_config.hf_config, flags.resolved(runner.server_args)
        self.device: torch.device = backend.req_to_token.device
        modules: list[Any] = list(runner.model.modules())
        self.layers = [module for module in modules if isinstance(module, RadixAttention)]
        layer_ids = [layer.layer_id for layer in self.layers]
        self.checks = SpotChecks(watcher, layer_ids) if watcher else None

    @property
    def heads(self) -> int:
        """One rank's, before stock pads them."""
        return self.layers[0].tp_q_head_num

    def obstacle(self) -> str | None:
        pool = self.backend.token_to_kv_pool
        layout = getattr(getattr(pool, "kv_layout", None), "value", "v4")
        if not is_hopper(self.device):
            return "the kernels are for Hopper GPUs"
        if self.runner.model_config.dtype != torch.bfloat16:
            return f"the model runs in {self.runner.model_config.dtype}"
        if self.flags.attn_cp_size > 1:
            return "context parallelism"
        if self.backend.hisparse_coordinator is not None:
            return "HiSparse"
        if layout != "v4" or getattr(pool, "uniform_fp8", False):
            return "the cache does not have V4's layout"
        return None if self.layers else "the model has no attention layer"

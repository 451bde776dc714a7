"""What the fast features know of one loaded DeepSeek-V4 or V4.1, the target or the draft."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.layers.radix_attention import RadixAttention

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner
from nsa_plugin.serving.v4.costs import INDEXED_RATIO
from nsa_plugin.serving.verifier.spot_checks import SpotChecks

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher


def is_v41(config: HfConfig) -> bool:
    """V4.1 has no layer of the ratio at which V4's indexer selects."""
    return INDEXED_RATIO not in getattr(config, "compress_ratios", ())


class V4Model:
    def __init__(
        self,
        backend: Any,
        runner: ModelRunner,
        deterministic: bool,
        group: Group | None,
        watcher: GraphWatcher | None,
    ) -> None:
        """`backend` is the model's first."""
        self.backend, self.runner, self.group, self.watcher = backend, runner, group, watcher
        self.deterministic, self.is_draft = deterministic, runner.is_draft_worker
        self.config, self.flags = runner.model_config.hf_config, flags.resolved(runner.server_args)
        self.device: torch.device = backend.req_to_token.device
        self.gpu = Gpu.of(self.device)
        self.top_k: int = runner.model_config.hf_text_config.index_topk
        modules: list[Any] = list(runner.model.modules())
        self.layers = [module for module in modules if isinstance(module, RadixAttention)]
        self.indexers = [module for module in modules if isinstance(module, C4Indexer)]
        self.sinks = dict(pair for module in modules for pair in _own_sinks(module))
        layer_ids = [layer.layer_id for layer in self.layers]
        self.checks = SpotChecks(watcher, layer_ids) if watcher else None

    @property
    def heads(self) -> int:
        """One rank's, before stock pads them."""
        return self.layers[0].tp_q_head_num

    @property
    def index_heads(self) -> int:
        return self.indexers[0].n_heads

    def ranks(self) -> Ranks:
        return Ranks.of(self.group, self.gpu)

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


def _own_sinks(owner: Any) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield a layer's number, and a view of this rank's sinks, which follows a weight update.

    Stock attends with a padded copy. SGLang 0.5.17 never refreshes that, and later releases refresh
    the target's but not the draft's.
    """
    for layer in owner.children():
        if isinstance(layer, RadixAttention) and hasattr(owner, "attn_sink"):
            shares = owner.attn_sink.data.view(-1, layer.tp_q_head_num)
            yield layer.layer_id, shares[owner.attn_tp_rank]

"""What the fast features know of one loaded model, the target or the draft."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.stock import flags, release
from nsa_plugin.serving.stock.protocols import ModelRunner
from nsa_plugin.serving.verifier.spot_checks import SpotChecks

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

_KNOWN_ARCHITECTURES = (
    "Deepseek",
    "GlmMoeDsa",
    "Glm5Next",
    "MistralLarge3",
    "Pixtral",
    "Longcat",
    "Dots3Note",
    "HYV4ForCausalLM",
)
"""SGLang 1.0.1 serves more on this backend, with layers that share KV, or gate their indexers."""
_OLDEST_FOR_POOLED_KEYS = Version("0.5.22")


class DsaModel:
    def __init__(
        self,
        backend: Any,
        runner: ModelRunner,
        deterministic: bool,
        group: Group | None,
        watcher: GraphWatcher | None,
    ) -> None:
        """`backend` is the model's first. What may differ among them, each decides for itself."""
        self.backend, self.runner, self.group, self.watcher = backend, runner, group, watcher
        self.deterministic, self.is_draft = deterministic, runner.is_draft_worker
        self.config, self.flags = runner.model_config.hf_config, flags.resolved(runner.server_args)
        self.device: torch.device = backend.req_to_token.device
        self.gpu = Gpu.of(self.device)
        self.top_k: int = backend.dsa_index_topk
        self.pools_keys = stock.pools_keys(backend)
        self.has_rope: bool = backend.qk_rope_head_dim > 0
        modules: list[Any] = list(runner.model.modules())
        self.layers = [module for module in modules if hasattr(module, "attn_mha")]
        self.indexers = [module for module in modules if isinstance(module, Indexer)]
        self.selecting = [layer for layer in self.layers if not layer.skip_topk] or self.layers
        """The layers that run an indexer. The others reuse the last selection."""
        self.shape = costs.Heads(
            backend.num_q_heads,
            backend.qk_nope_head_dim + backend.qk_rope_head_dim,
            runner.model_config.v_head_dim,
            "FP8" if backend.dsa_kv_cache_store_fp8 else "bf16",
        )

    def obstacle(self) -> str | None:
        architecture = self.config.architectures[0]
        if not is_hopper(self.device):
            return "the kernels are for Hopper GPUs"
        if not architecture.startswith(_KNOWN_ARCHITECTURES):
            return f"the fast path has not been tried with {architecture}"
        if self.pools_keys and release.SGLANG < _OLDEST_FOR_POOLED_KEYS:
            return f"pooled index keys lie in other pages before SGLang {_OLDEST_FOR_POOLED_KEYS}"
        if self.runner.model_config.dtype != torch.bfloat16:
            return f"the model runs in {self.runner.model_config.dtype}"
        if is_dsa_enable_prefill_cp():
            return "context parallelism"
        if self.backend.hisparse_coordinator is not None:
            return "HiSparse"
        return None if self.layers else "the model's attention is not DeepSeek's"

    def attention_obstacle(self) -> str | None:
        """Name what our attention kernels lack for this model's cache or softmax."""
        backend = self.backend
        rope = layout.ROPE if self.has_rope else 0
        if (backend.kv_lora_rank, backend.qk_rope_head_dim) != (layout.LATENT, rope):
            return f"a latent of {backend.kv_lora_rank} + {backend.qk_rope_head_dim} channels"
        if self.shape.kv == "FP8" and not self.has_rope:
            return "the cache has FP8 rows without a rotary part"
        if self.shape.kv == "bf16" and backend.token_to_kv_pool.dtype != torch.bfloat16:
            return "the cache has FP8 rows without scales"
        if "trtllm" in (backend.dsa_prefill_impl, backend.dsa_decode_impl):
            return "the model prepares its queries for trtllm"
        if any(getattr(layer, "learnable_sink_param", None) is not None for layer in self.layers):
            return "attention sinks"
        if any(layer.attn_mqa.logit_cap for layer in self.layers):
            return "the model caps its attention scores"
        return None

    def first_cache(self) -> torch.Tensor:
        """Return the first layer's KV cache, with a row for each slot."""
        return self.backend.token_to_kv_pool.get_key_buffer(self.layers[0].layer_id).flatten(1)

    def ranks(self) -> Ranks:
        return Ranks.of(self.group, self.gpu)

    def spot_checks(self) -> SpotChecks | None:
        """Layers that share an index run only some of our kernels, so they are not sampled."""
        layer_ids = [layer.layer_id for layer in self.selecting]
        return SpotChecks(self.watcher, layer_ids) if self.watcher else None

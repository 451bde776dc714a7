"""What the features know of one loaded model on stock's DSA backend, the target or the draft."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import torch

from nsa_plugin.kernels.attention import layout
from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.stock import flags

_DENSE_LIMIT = "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"


class DsaModel(Model):
    has_eager_layers: ClassVar[bool] = False
    """Whether the host launches most layers itself, even in a prefill graph."""

    @classmethod
    def foreseen_backend(cls, launch: Launch) -> dict[str, object]:
        widths = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        return {name: getattr(launch.model_config, name) for name in widths} | {
            "num_q_heads": launch.heads,
            "dsa_index_topk": launch.model_config.hf_text_config.index_topk,
            "dsa_kv_cache_store_fp8": launch.flags.kv_cache_dtype == "fp8_e4m3",
            "dsa_prefill_impl": launch.flags.dsa_prefill_backend,
            "dsa_decode_impl": launch.flags.dsa_decode_backend,
            "speculative_num_draft_tokens": launch.flags.speculative_num_draft_tokens,
        }

    @cached_property
    def layers(self) -> list[Any]:
        return [module for module in self.modules if hasattr(module, "attn_mha")]

    @cached_property
    def indexers(self) -> list[Any]:
        return [each for each in self.modules if isinstance(each, stock.INDEXER_CLASS.get())]

    @cached_property
    def selecting(self) -> list[Any]:
        """The layers that run an indexer. The others reuse the last selection."""
        return [layer for layer in self.layers if not layer.skip_topk] or self.layers

    @cached_property
    def selecting_layers(self) -> list[int]:
        return [layer.layer_id for layer in self.selecting]

    @property
    def attending_layers(self) -> list[int]:
        """Layers that share an index run only some of our kernels, so they are not sampled."""
        return self.selecting_layers

    @cached_property
    def shape(self) -> costs.Heads:
        backend = self.backend
        return costs.Heads(
            backend.num_q_heads,
            backend.qk_nope_head_dim + backend.qk_rope_head_dim,
            self.runner.model_config.v_head_dim,
            "FP8" if backend.dsa_kv_cache_store_fp8 else "bf16",
        )

    @property
    def head_counts(self) -> set[int]:
        """The heads that a rank has in each kind of layer."""
        return {self.shape.heads}

    @cached_property
    def window_layers(self) -> frozenset[int]:
        """The numbers of the layers that attend to a short window, and run no indexer."""
        return frozenset()

    @cached_property
    def has_sinks(self) -> bool:
        return stock.has_sinks(self.launch.model_config)

    @property
    def top_k(self) -> int:
        return self.backend.dsa_index_topk

    @property
    def has_rope(self) -> bool:
        return self.backend.qk_rope_head_dim > 0

    def lengths(self, batch: Batch) -> costs.Prefill:
        return costs.Prefill(batch.new, batch.total, self.top_k)

    def obstacle(self) -> str | None:
        if obstacle := super().obstacle():
            return obstacle
        if stock.PREFILL_CP():
            return "context parallelism"
        return None if self.selecting_layers else "the model's attention is not DeepSeek's"

    def route_variables(self) -> dict[str, str]:
        fused = str(self.backend.use_fused_topk)
        return {_DENSE_LIMIT: str(flags.variable(_DENSE_LIMIT)), "SGLANG_DSA_FUSE_TOPK": fused}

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
        sinks = (getattr(layer, "learnable_sink_param", None) for layer in self.layers)
        if any((own is not None) != self.has_sinks for own in sinks):
            return "its layers and its config disagree on attention sinks"
        if any(layer.attn_mqa.logit_cap for layer in self.layers):
            return "the model caps its attention scores"
        return None

    def unfused_topk(self) -> str | None:
        return None if self.backend.use_fused_topk else "SGLANG_DSA_FUSE_TOPK is off"

    def first_cache(self) -> torch.Tensor:
        """Return the first layer's KV cache, with a row for each slot."""
        return self.backend.token_to_kv_pool.get_key_buffer(self.layers[0].layer_id).flatten(1)

    def serving_backend(self) -> Any:
        """Return the backend of the forward pass in progress, if it is ours for this model."""
        backend = stock.current_backend()
        return backend if getattr(backend, "served_model", None) is self else None

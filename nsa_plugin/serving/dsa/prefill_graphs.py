"""Masked attention inside SGLang's breakable prefill graphs.

Those graphs know only the absorbed form. But they pause for each layer's attention, before its
queries are absorbed. We extend that pause up to the output projection, so that each batch can
choose its form.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
    is_in_breakable_cuda_graph,
)
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    get_tc_piecewise_forward_context,
)
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from nsa_plugin.serving.dsa.routes import MOST_STOCK_GRAPH_TOKENS


class PrefillGraphs:
    """Serves one model, in the graphs of more than `MOST_STOCK_GRAPH_TOKENS`."""

    def __init__(self, layers: list[Any]) -> None:
        self._has_paused = False
        self._refusal: str | None = None
        own = DeepseekV2AttentionMLA.forward_absorb_core
        if any(getattr(type(layer), "forward_absorb_core", None) is not own for layer in layers):
            self._refusal = "the model has its own absorbed attention"
            return
        for layer in layers:
            layer.forward_absorb_core = partial(self._attend, layer, layer.forward_absorb_core)

    def obstacle(self) -> str | None:
        """Say why the graphs that were captured so far cannot take the masked form."""
        if self._refusal or self._has_paused:
            return self._refusal
        return (
            f"no breakable one has more than {MOST_STOCK_GRAPH_TOKENS:,} tokens: "
            "see --cuda-graph-max-bs-prefill"
        )

    def can_mask(self, tokens: int) -> bool:
        """Whether the batch is about to run in a graph that pauses our way."""
        is_large = tokens > MOST_STOCK_GRAPH_TOKENS
        return is_large and is_in_breakable_cuda_graph() and not self.obstacle()

    def _attend(self, layer: Any, stock: Callable[..., object], *state: Any) -> object:
        """`state` is what the layer's `forward_absorb_prepare` returned."""
        if not is_in_breakable_cuda_graph() or len(state[0]) <= MOST_STOCK_GRAPH_TOKENS:
            return stock(*state)
        q_rope, k_rope, _, latent, batch, _, _, selection, rescaling, plan, *gates = state
        if batch.global_num_tokens_cpu is not None:
            self._refusal = "data-parallel ranks pad their batches"
        elif plan is None:
            self._refusal = "the model absorbs its queries within the graph"
        elif any(extra is not None for extra in (rescaling, *gates)):
            self._refusal = "the model rescales or gates its attention"
        if self._refusal:
            return stock(*state)

        self._has_paused = True
        # Both parts are slices of one projection, so nothing is copied if RoPE worked in place.
        q_nope = plan.q_nope_t.transpose(0, 1)
        q = q_nope.as_strided((*q_nope.shape[:2], layer.qk_head_dim), q_nope.stride())
        q[..., layer.qk_nope_head_dim :] = q_rope
        out = q.new_empty(*q.shape[:2], layer.v_head_dim)
        _pause(layer, q, latent, k_rope, selection, out)
        hidden = layer.o_proj(out.flatten(1))[0]
        if layer.next_skip_topk is None:
            return hidden
        return hidden, (selection if layer.next_skip_topk else None)


@eager_on_graph(True)
def _pause(layer: Any, *padded: torch.Tensor) -> None:
    """Runs in every replay, on the same tensors. The last is the result."""
    batch = copy.copy(get_tc_piecewise_forward_context().forward_batch)
    backend, tokens = get_attn_backend(), sum(batch.extend_seq_lens_cpu)
    batch.out_cache_loc = batch.out_cache_loc[:tokens]
    attend = _masked if backend.is_masked(batch.forward_mode) else _absorbed
    attend(backend, layer, batch, *(tensor[:tokens] for tensor in padded))
    padded[-1][tokens:].zero_()


def _absorbed(backend: Any, layer: Any, batch: Any, *tensors: torch.Tensor) -> None:
    q, latent, k_rope, slots, out = tensors
    q_nope, q_rope = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 2)
    absorbed = torch.bmm(q_nope.transpose(0, 1), layer.w_kc).transpose(0, 1)
    named = {"q_rope": q_rope, "k_rope": k_rope, "topk_indices": slots}
    mixed = backend.forward_extend(absorbed, latent, latent, layer.attn_mqa, batch, **named)
    torch.bmm(mixed.reshape(absorbed.shape).transpose(0, 1), layer.w_vc, out=out.transpose(0, 1))


def _masked(backend: Any, layer: Any, batch: Any, *tensors: torch.Tensor) -> None:
    q, latent, k_rope, rows, out = tensors
    latent = latent[:, 0]
    layer._set_mla_kv_buffer(None, latent, k_rope, batch)
    if any(batch.extend_prefix_lens_cpu):
        latent, k_rope = _read_whole_requests(backend, layer, batch)
    expanded = layer.kv_b_proj(latent)[0].view(len(latent), layer.num_local_heads, -1)
    k_nope, v = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], 2)
    k = layer._concat_and_cast_mha_k(k_nope, k_rope, batch)
    backend.attend_masked(q, k, v, rows, layer.attn_mha, batch, out)


def _read_whole_requests(backend: Any, layer: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if backend.dsa_kv_cache_store_fp8:
        return layer._get_mla_kv_buffer_from_fp8_for_dsa(batch)
    slots = backend.forward_metadata.page_table_1_flattened
    return layer._get_mla_kv_buffer(slots, torch.bfloat16, batch)

"""Masked prefill attention: keys and values are expanded by head, and the selection is a mask.

Stock's layer absorbs its queries, except in prefill graphs, where it leaves that to the pause for
attention. We have it leave them unabsorbed for a masked batch too, and take over from there to the
output projection. In a graph that stretch is one pause, so each replay can choose its form.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
    is_in_breakable_cuda_graph,
)
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    get_tc_piecewise_forward_context,
    is_in_tc_piecewise_cuda_graph,
)

from nsa_plugin.kernels.attention import layout, masked
from nsa_plugin.kernels.attention.masked import KEYS_PER_TILE, masked_attention
from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.attention.gathered import ROUTING
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND, LAYER, METADATA
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.route import Attention
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls, overrides, reads, wraps
from nsa_plugin.serving.verifier.spot_checks import sampled_rows
from nsa_plugin.verify.attention import compare_masked

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginAttentionBackend

IN_GRAPHS = "masked attention in prefill graphs"
"""This part is reported by itself, since it depends on what was captured."""

_DEFERS = wraps(
    f"{LAYER}._can_fuse_bmm_into_attention",
    "forward_batch",
    "A masked batch's queries must stay unabsorbed.",
    mirrored=True,
)
_CORE = wraps(
    f"{LAYER}.forward_absorb_core",
    "q_pe, k_pe, q_nope_out, k_nope, forward_batch, zero_allocator, positions, topk_indices, "
    "llama_4_scaling, fusion_plan, gate?, attention_output_gate?",
    "We attend and project the output of masked batches, and of all in large prefill graphs.",
    mirrored=True,
)


class _Tokens(NamedTuple):
    """A layer's tensors, with a row for each token."""

    q: torch.Tensor
    """[tokens, heads, nope + rope], not absorbed."""
    latent: torch.Tensor
    k_rope: torch.Tensor
    selection: torch.Tensor
    out: torch.Tensor
    """[tokens, heads, value width]."""


class MaskedPrefill(FastFeature[DsaModel]):
    name, part = "masked prefill attention", "prefill"
    seams = (
        _DEFERS,
        _CORE,
        ROUTING,
        overrides(
            f"{BACKEND}.get_topk_transform_method",
            "forward_mode",
            "A masked batch's selection names rows of its expanded keys, and not slots.",
        ),
        reads(f"{METADATA}.page_table_1_flattened", "It has the slots of a batch's prefixes."),
        reads(
            f"{LAYER}._make_mla_bmm_fusion_plan",
            "Its plan has the unabsorbed queries.",
            mirrored=True,
        ),
        calls(
            f"{LAYER}._set_mla_kv_buffer",
            "latent_cache, kv_a, k_pe, forward_batch",
            "It stores a masked batch's tokens.",
        ),
    )
    _has_paused = False
    _graph_refusal: str | None = None

    def obstacle(self) -> str | None:
        model, shape = self.model, self.model.shape
        if model.deterministic:
            return "deterministic inference takes one kernel for every batch"
        if model.is_draft:
            return "it reuses its prefill's selection as slots"
        if not 1 < shape.heads <= costs.MAX_MASKED_HEADS:
            return f"stock is faster at {shape.heads} heads a rank"
        if (shape.key_width, shape.value_width) not in KEYS_PER_TILE:
            return f"heads of {shape.key_width} and {shape.value_width} channels"
        if not model.backend.use_fused_topk:
            return "unfused top-k"
        if model.flags.enable_return_indexer_topk:
            return "--enable-return-indexer-topk returns slots"
        if model.flags.pp_size > 1 and stock.shares_indices(model.runner.model_config):
            return "pipeline stages pass on a shared index as slots"
        if model.flags.enable_two_batch_overlap:
            return "two-batch overlap"
        if flags.has_lora(model.flags):
            return "LoRA"
        return model.attention_obstacle() or self._layer_obstacle()

    def _layer_obstacle(self) -> str | None:
        layers = self.model.layers
        if any(getattr(type(layer), _CORE.name, None) is not _CORE.get() for layer in layers):
            return "the model has its own absorbed attention"
        if any(layer.use_deep_gemm_bmm or layer.w_kc.dtype != torch.bfloat16 for layer in layers):
            return "the model absorbs its queries in FP8"
        is_gated = any(hasattr(layer, "prepare_attention_output_gate") for layer in layers)
        if is_gated or getattr(self.model.config, "llama_4_scaling", None):
            return "the model rescales or gates its attention"
        if not all(getattr(layer, "save_kv_cache", True) for layer in layers):
            return "layers share their KV"
        return None

    def install(self) -> None:
        for layer in self.model.layers:
            changes.wrap_on(layer, _DEFERS, self._defers_absorbing)
            changes.wrap_on(layer, _CORE, partial(self._attend, layer))

    def warm_up(self) -> None:
        shape, device = self.model.shape, self.model.device
        masked.load(shape.key_width, shape.value_width, device)
        cache = self.model.first_cache()
        read_kv(cache, cache.new_zeros(1, dtype=torch.int32))

    def reports(self) -> list[Report]:
        return [Report.running(self.name), Report.unless(IN_GRAPHS, self._graph_obstacle())]

    def can_serve(self, backend: PluginAttentionBackend, batch: costs.Prefill) -> bool:
        """Whether the batch is about to run eagerly, or in a graph that pauses our way."""
        if not backend.use_fused_topk or is_in_tc_piecewise_cuda_graph():
            return False
        if not is_in_breakable_cuda_graph():
            return True
        return sum(batch.new) > costs.MAX_STOCK_GRAPH_TOKENS and not self._graph_obstacle()

    def _graph_obstacle(self) -> str | None:
        """Say why the graphs that were captured so far cannot take the masked form."""
        if self._graph_refusal or self._has_paused:
            return self._graph_refusal
        return (
            f"no breakable one has more than {costs.MAX_STOCK_GRAPH_TOKENS:,} tokens: "
            "see --cuda-graph-max-bs-prefill"
        )

    def _is_masked(self, batch: ForwardBatch) -> bool:
        backend = stock.sparse_backend(get_attn_backend())
        if getattr(backend, "fast", None) is not self.fast:
            return False
        return backend.route_of(batch.forward_mode).attention is Attention.MASKED

    def _defers_absorbing(self, stock_defers: Callable[..., bool], batch: ForwardBatch) -> bool:
        return stock_defers(batch) or self._is_masked(batch)

    def _pauses(self, tokens: int, batch: ForwardBatch, plan: object) -> bool:
        """Whether the graph that is being captured gets our pause."""
        if tokens <= costs.MAX_STOCK_GRAPH_TOKENS:
            return False
        if batch.global_num_tokens_cpu is not None:
            self._graph_refusal = "the ranks pad their batches"
        elif plan is None:
            self._graph_refusal = "the model absorbs its queries within the graph"
        self._has_paused = not self._graph_refusal
        return self._has_paused

    def _attend(self, layer: Any, stock_core: Callable[..., object], *state: Any) -> object:
        """`state` is what the layer's `forward_absorb_prepare` returned, in `_CORE`'s order."""
        q_rope, k_rope, _, latent, batch, _, _, selection, _, plan = state[:10]
        in_graph = is_in_breakable_cuda_graph()
        if not (self._pauses(len(q_rope), batch, plan) if in_graph else self._is_masked(batch)):
            return stock_core(*state)

        # Both parts are slices of one projection, so nothing is copied if RoPE worked in place.
        q_nope = plan.q_nope_t.transpose(0, 1)
        q = q_nope.as_strided((*q_nope.shape[:2], layer.qk_head_dim), q_nope.stride())
        q[..., layer.qk_nope_head_dim :] = q_rope
        out = q.new_empty(*q.shape[:2], layer.v_head_dim)
        if in_graph:
            _pause(layer, q, latent, k_rope, selection, out)
        else:
            _attend_real_rows(layer, batch, _Tokens(q, latent, k_rope, selection, out))
        hidden = layer.o_proj(out.flatten(1))[0]
        if layer.next_skip_topk is None:
            return hidden
        return hidden, (selection if layer.next_skip_topk else None)


@eager_on_graph(True)
def _pause(
    layer: Any,
    q: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    selection: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Runs in every replay, on the same tensors."""
    batch = get_tc_piecewise_forward_context().forward_batch
    _attend_real_rows(layer, batch, _Tokens(q, latent, k_rope, selection, out))


def _attend_real_rows(layer: Any, batch: ForwardBatch, padded: _Tokens) -> None:
    backend = stock.sparse_backend(get_attn_backend())
    rows = len(backend.forward_metadata.dsa_seqlens_expanded)
    batch = copy.copy(batch)
    batch.out_cache_loc = batch.out_cache_loc[:rows]
    is_masked = backend.route_of(batch.forward_mode).attention is Attention.MASKED
    attend = _masked if is_masked else _absorbed
    attend(backend, layer, batch, _Tokens._make(tensor[:rows] for tensor in padded))
    padded.out[rows:].zero_()


def _absorbed(backend: Any, layer: Any, batch: ForwardBatch, tokens: _Tokens) -> None:
    q_nope, q_rope = tokens.q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 2)
    absorbed = torch.bmm(q_nope.transpose(0, 1), layer.w_kc).transpose(0, 1)
    mixed = backend.forward_extend(
        absorbed,
        tokens.latent,
        tokens.latent,
        layer.attn_mqa,
        batch,
        q_rope=q_rope,
        k_rope=tokens.k_rope,
        topk_indices=tokens.selection,
    )
    by_head = mixed.reshape(absorbed.shape).transpose(0, 1)
    torch.bmm(by_head, layer.w_vc, out=tokens.out.transpose(0, 1))


def _masked(backend: Any, layer: Any, batch: ForwardBatch, tokens: _Tokens) -> None:
    metadata, latent, k_rope = backend.forward_metadata, tokens.latent[:, 0], tokens.k_rope
    layer._set_mla_kv_buffer(None, latent, k_rope, batch)
    if any(batch.extend_prefix_lens_cpu):
        cache = backend.token_to_kv_pool.get_key_buffer(layer.layer_id).flatten(1)
        cached = read_kv(cache, metadata.page_table_1_flattened)
        latent, k_rope = cached[:, : layout.LATENT], cached[:, None, layout.LATENT :]
    k, v = _expand(layer, latent, k_rope)
    bounds, scale = (metadata.cu_seqlens_q, metadata.cu_seqlens_k), layer.attn_mha.scaling
    inputs = (tokens.q, k, v, tokens.selection, *bounds, scale)
    backend.launched("attention", "masked")
    masked_attention(*inputs, max_seqlen_k=metadata.max_seq_len_k, out=tokens.out)
    rows = len(tokens.out)
    if backend.checks and backend.checks.covers(layer.layer_id, rows):
        place, name = backend.place_of(batch), f"layer {layer.layer_id} attention"
        compare = partial(compare_masked, place, name, inputs, range(rows)[sampled_rows(rows)])
        backend.checks.add("masked attention", place, layer.layer_id, compare, tokens.out)


def _expand(
    layer: Any, latent: torch.Tensor, k_rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return [tokens, heads, width] keys and values, from the bf16 weights that absorb queries.

    With FP8 weights `kv_b_proj` would quantise the latent, which stock's sparse path never does.
    """
    heads, nope = layer.w_kc.shape[:2]
    k = latent.new_empty(len(latent), heads, layer.qk_head_dim)
    torch.bmm(latent.expand(heads, -1, -1), layer.w_kc.mT, out=k[..., :nope].transpose(0, 1))
    if k_rope.numel():
        # torch copies strided tensors an element at a time, so the elements are made wide.
        k[..., nope:].view(torch.complex128).copy_(k_rope.view(torch.complex128))
    v = torch.nn.functional.linear(latent, layer.w_vc.mT.flatten(0, 1))
    return k, v.view(len(latent), heads, -1)

"""Masked prefill attention: keys and values are expanded by head, and the selection is a mask.

Stock's layer absorbs its queries, except in prefill graphs, where it leaves that to the break for
attention. We have it leave them unabsorbed for a masked batch too, and take over from there to the
output projection. In a graph that stretch is one break, so each replay can choose its form.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from nsa_plugin.kernels.attention import layout, masked
from nsa_plugin.kernels.attention.masked import KEYS_PER_TILE, masked_attention
from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.attention import sinks
from nsa_plugin.serving.dsa.attention.gathered import ROUTING
from nsa_plugin.serving.dsa.attention.output_gate import OutputGate
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.costs import Attention
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND, LAYER, METADATA
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import (
    DETERMINISTIC_INFERENCE,
    LORA,
    RETURNED_SELECTIONS,
    TWO_BATCH_OVERLAP,
    conflict,
    variable_on,
)
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import fields, overrides, reads, wraps
from nsa_plugin.serving.verifier.checks import Op, sampled_rows
from nsa_plugin.verify.attention import compare_masked

_OP = Op("masked attention", "attention", compare_masked)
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


class MaskedPrefill(Feature[DsaModel]):
    name, switch = "masked prefill attention", "prefill"
    seams = (
        _DEFERS,
        _CORE,
        *ROUTING,
        *context.BREAK_SEAMS,
        context.IN_PIECEWISE_GRAPH,
        stock.TOPK_FORMS,
        stock.SKIPS_TOPK,
        *fields(
            LAYER,
            "qk_head_dim, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, w_vc, o_proj, "
            "next_skip_topk",
            "We take the layer from its queries to its output.",
        ),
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
        stock.STORE_TOKENS,
    )
    needs = (sinks.PrefillSinks, OutputGate)
    conflicts = (
        DETERMINISTIC_INFERENCE,
        conflict("it reuses its prefill's selection as slots", lambda launch: launch.is_draft),
        RETURNED_SELECTIONS,
        TWO_BATCH_OVERLAP,
        LORA,
        variable_on(
            "SGLANG_DSA_TOPK_BROADCAST",
            "SGLANG_DSA_TOPK_BROADCAST needs the selection in one form on every rank",
        ),
    )
    _has_broken_a_graph = False
    _graph_refusal: str | None = None

    def obstacle(self) -> str | None:
        model, shape = self.model, self.model.shape
        if not 1 < shape.heads <= costs.MAX_MASKED_HEADS:
            return f"stock is faster at {shape.heads} heads a rank"
        if (shape.key_width, shape.value_width) not in KEYS_PER_TILE:
            return f"heads of {shape.key_width} and {shape.value_width} channels"
        if model.launch.flags.pp_size > 1 and stock.shares_indices(model.runner.model_config):
            return "pipeline stages pass on a shared index as slots"
        return model.unfused_topk() or model.attention_obstacle() or self._layer_obstacle()

    def _layer_obstacle(self) -> str | None:
        layers = self.model.layers
        if any(getattr(type(layer), _CORE.name, None) is not _CORE.get() for layer in layers):
            return "the model has its own absorbed attention"
        if any(layer.use_deep_gemm_bmm or layer.w_kc.dtype != torch.bfloat16 for layer in layers):
            return "the model absorbs its queries in FP8"
        is_gated = any(hasattr(layer, "prepare_attention_output_gate") for layer in layers)
        has_unknown_gate = is_gated and not self.model.get(OutputGate)
        if has_unknown_gate or getattr(self.model.launch.config, "llama_4_scaling", None):
            return "the model rescales or gates its attention"
        if not all(getattr(layer, "save_kv_cache", True) for layer in layers):
            return "layers share their KV"
        return None

    def warm_up(self) -> None:
        shape, device = self.model.shape, self.model.device
        masked.load(shape.key_width, shape.value_width, device, self.model.has_sinks)
        cache = self.model.first_cache()
        read_kv(cache, cache.new_zeros(1, dtype=torch.int32))

    def install(self) -> None:
        self._graph_break = context.graph_break(_attend_in_replay)
        for layer in self.model.layers:
            changes.wrap_on(layer, _DEFERS, self._defers_absorbing)
            changes.wrap_on(layer, _CORE, partial(self._attend, layer))

    def reports(self) -> list[Report]:
        in_graphs = Report.unless("masked attention in prefill graphs", self._graph_obstacle())
        return [Report.running(self.name), in_graphs]

    def can_serve(self, batch: DsaBatch, backend: Any) -> bool:
        """Whether the batch is about to run eagerly, or in a graph that has our break."""
        if not backend.use_fused_topk or context.IN_PIECEWISE_GRAPH():
            return False
        if not context.IN_BREAKABLE_GRAPH():
            return True
        return batch.rows > costs.MAX_UNMASKED_GRAPH_TOKENS and not self._graph_obstacle()

    def _graph_obstacle(self) -> str | None:
        """Say why the graphs that were captured so far cannot take the masked form."""
        if self._graph_refusal or self._has_broken_a_graph:
            return self._graph_refusal
        return (
            f"no prefill graph has more than {costs.MAX_UNMASKED_GRAPH_TOKENS:,} tokens: "
            "see --cuda-graph-max-bs-prefill"
        )

    def _is_masked(self) -> bool:
        backend = self.model.serving_backend()
        return backend is not None and backend.batch.route.attention is Attention.MASKED

    def _defers_absorbing(self, stock_defers: Callable[..., bool], batch: ForwardBatch) -> bool:
        return stock_defers(batch) or self._is_masked()

    def _breaks(self, tokens: int, batch: ForwardBatch, plan: object) -> bool:
        """Whether the graph that is being captured gets our break."""
        if tokens <= costs.MAX_UNMASKED_GRAPH_TOKENS or not self.model.serving_backend():
            return False
        if batch.global_num_tokens_cpu is not None:
            self._graph_refusal = "the ranks pad their batches"
        elif plan is None:
            self._graph_refusal = "the model absorbs its queries within the graph"
        self._has_broken_a_graph = not self._graph_refusal
        return self._has_broken_a_graph

    def _attend(self, layer: Any, stock_core: Callable[..., object], *state: Any) -> object:
        """`state` is what the layer's `forward_absorb_prepare` returned, in `_CORE`'s order."""
        q_rope, k_rope, _, latent, batch, _, _, selection, _, plan = state[:10]
        in_graph = context.IN_BREAKABLE_GRAPH()
        if not (self._breaks(len(q_rope), batch, plan) if in_graph else self._is_masked()):
            return stock_core(*state)

        # Both halves are slices of one projection, so nothing is copied if RoPE worked in place.
        q_nope = plan.q_nope_t.transpose(0, 1)
        q = q_nope.as_strided((*q_nope.shape[:2], layer.qk_head_dim), q_nope.stride())
        q[..., layer.qk_nope_head_dim :] = q_rope
        tokens = _Tokens(q, latent, k_rope, selection, q.new_empty(*q.shape[:2], layer.v_head_dim))
        if in_graph:
            self._graph_break(layer, *tokens)
        else:
            _attend_real_rows(layer, batch, tokens)
        heads = tokens.out.flatten(1)
        if gate := self.model.get(OutputGate):
            heads = gate.apply(layer, heads, state[-1])
        hidden = layer.o_proj(heads)[0]  # GigaChat4's gate is a hook on this module
        if layer.next_skip_topk is None:
            return hidden
        return hidden, (selection if layer.next_skip_topk else None)


def _attend_in_replay(layer: Any, *tokens: torch.Tensor) -> None:
    _attend_real_rows(layer, context.replayed_batch(), _Tokens(*tokens))


def _attend_real_rows(layer: Any, batch: ForwardBatch, padded: _Tokens) -> None:
    backend, tokens = stock.current_backend(), padded
    rows = len(backend.batch.metadata.dsa_seqlens_expanded)
    if rows < len(padded.out):
        batch, tokens = copy.copy(batch), _Tokens._make(tensor[:rows] for tensor in padded)
        batch.out_cache_loc = batch.out_cache_loc[:rows]
        padded.out[rows:].zero_()
    if backend.batch.route.attention is Attention.MASKED:
        _masked(backend.served_model, backend.batch, layer, batch, tokens)
    else:
        _absorbed(backend, layer, batch, tokens)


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
        **sinks.as_keyword(sinks.sinks_of(layer)),
    )
    by_head = mixed.reshape(absorbed.shape).transpose(0, 1)
    torch.bmm(by_head, layer.w_vc, out=tokens.out.transpose(0, 1))


def _masked(
    model: DsaModel, batch: DsaBatch, layer: Any, forward_batch: ForwardBatch, tokens: _Tokens
) -> None:
    metadata, latent, k_rope = batch.metadata, tokens.latent[:, 0], tokens.k_rope
    layer._set_mla_kv_buffer(None, latent, k_rope, forward_batch)
    if any(forward_batch.extend_prefix_lens_cpu):
        cache = model.backend.token_to_kv_pool.get_key_buffer(layer.layer_id).flatten(1)
        assert metadata.page_table_1_flattened is not None, "stock lists the prefixes' slots"
        cached = read_kv(cache, metadata.page_table_1_flattened)
        latent, k_rope = cached[:, : layout.LATENT], cached[:, None, layout.LATENT :]
    k, v = _expand(layer, latent, k_rope)
    bounds, scale = (metadata.cu_seqlens_q, metadata.cu_seqlens_k), layer.attn_mha.scaling
    inputs, rows = (tokens.q, k, v, tokens.selection, *bounds, scale), len(tokens.out)
    own_sinks = sinks.sinks_of(layer)
    masked_attention(*inputs, max_seqlen_k=metadata.max_seq_len_k, sinks=own_sinks, out=tokens.out)
    batch.count("attention", "masked")
    sample = range(rows)[sampled_rows(rows)]
    model.checks.call(_OP, batch.place, layer.layer_id, (inputs, own_sinks, sample), (tokens.out,))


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

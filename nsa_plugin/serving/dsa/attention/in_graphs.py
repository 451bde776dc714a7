"""Attention in SGLang's breakable prefill graphs, where the host sets the pace of a short batch.

In each layer, stock's break absorbs the queries, stores the new tokens, attends and copies the
result. Only the choice of attention's kernel depends on the batch. So we capture the first two
steps, and the break has that kernel write straight into the graph's buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import Call, GatheredPrefill
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND, LAYER
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import (
    DATA_PARALLEL_ATTENTION,
    DETERMINISTIC_INFERENCE,
    TWO_BATCH_OVERLAP,
)
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.seam import reads, wraps

_FORM: dict[str, Any] = {"since": "0.5.23", "differs_before": True, "mirrored": True}
_BREAK = wraps(
    f"{LAYER}._eager_bmm_attention",
    "q_nope_t, w_kc, q_nope_out_buf, q_nope_out_view, k_nope, attn_output_buf, save_kv_cache, "
    "q_pe, k_pe, cos_sin_cache, is_neox, llama_4_scaling, topk_indices",
    "A prefill graph captures all of this break but attention's kernel.",
    **_FORM,
)


class AttentionInGraphs(Feature[DsaModel]):
    name, switch = "prefill graphs that break only for attention's kernel", "prefill"
    seams = (
        _BREAK,
        stock.STORE_TOKENS,
        *context.BREAK_SEAMS,
        reads(f"{BACKEND}.forward_extend", "Stock's break calls it, and ours does not.", **_FORM),
    )
    needs = (GatheredPrefill,)
    conflicts = (DETERMINISTIC_INFERENCE, DATA_PARALLEL_ATTENTION, TWO_BATCH_OVERLAP)
    was_captured = False

    def obstacle(self) -> str | None:
        return self.model.unfused_topk()

    def install(self) -> None:
        self._graph_break = context.graph_break(_attend)
        for layer in self.model.layers:
            changes.wrap_on(layer, _BREAK, partial(self._capture, layer))

    def reports(self) -> list[Report]:
        idle = None if self.was_captured else "no prefill graph left its attention to a break"
        return [Report.unless(self.name, idle)]

    def _capture(
        self, layer: Any, stock_break: Callable[..., None], *args: Any, **options: Any
    ) -> None:
        """Padding rows are stored too. SGLang gives them the reserved slot, and selects nothing."""
        if not (context.IN_BREAKABLE_GRAPH() and self.model.serving_backend()):
            return stock_break(*args, **options)
        q_by_head, absorbing, absorbed_by_head, absorbed, latent, out, stores, q_rope, k_rope = args
        self.was_captured = True
        torch.bmm(q_by_head, absorbing, out=absorbed_by_head)
        if stores:
            layer._set_mla_kv_buffer(None, latent[:, 0], k_rope, context.replayed_batch())
        selection, mixed = options["topk_indices"], out.view(absorbed.shape)
        return self._graph_break(layer.attn_mqa, absorbed, q_rope, selection, mixed)


def _attend(
    attention: Any,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    slots: torch.Tensor,
    out: torch.Tensor,
) -> None:
    backend, layer_id = context.ATTENTION_BACKEND(), attention.layer_id
    cache = backend.token_to_kv_pool.get_key_buffer(layer_id).flatten(1)
    call = Call(q_nope, q_rope, cache, slots, attention.scaling)
    backend.routed_kernel().attend(backend.batch, layer_id, call, out)

"""Gathered prefill attention with its rows split across ranks.

Every rank would gather the same cache rows for its own few heads. Instead the ranks exchange their
queries, and each gathers for a block of rows once, with all heads, in stock's FlashMLA kernel.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.kernels.attention.parts import FLASHMLA_COLUMNS, FLASHMLA_HEADS
from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.kernels.select.slots import gather_kv_slots
from nsa_plugin.serving.dsa.attention import sinks
from nsa_plugin.serving.dsa.attention.gathered import Call, GatheredPrefill, SlotAttention
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.stock import BACKEND, METADATA
from nsa_plugin.serving.launch import DETERMINISTIC_INFERENCE, TWO_BATCH_OVERLAP
from nsa_plugin.serving.ranks.shares import attend_on_share
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.seam import calls, reads
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.attention import compare_gathered

_FLASHMLA = calls(
    f"{BACKEND}._forward_flashmla_sparse",
    "q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length",
    "It attends with all heads on this rank's rows.",
)


class Pages(NamedTuple):
    """A batch's pages of an FP8 cache, side by side. FlashMLA's prefill kernel reads only bf16."""

    slots: torch.Tensor
    """Every slot of those pages."""
    places: torch.Tensor
    """[1, pages of the cache]: where each page is among them."""


class SplitAttention(SlotAttention):
    name, switch, kernel = "attention rows split across ranks", "split", "split"
    seams = (
        _FLASHMLA,
        context.IN_BREAKABLE_GRAPH,
        context.IN_PIECEWISE_GRAPH,
        reads(f"{METADATA}.indexer_seq_lens_cpu", "It says which pages a batch has."),
    )
    needs, conflicts = (GatheredPrefill,), (DETERMINISTIC_INFERENCE, TWO_BATCH_OVERLAP)
    # An FP8 cache is first widened to bf16, and the reference must round it so too.
    op = Op("split attention", "attention", partial(compare_gathered, key_dtype=torch.bfloat16))
    _sinks: sinks.SinksOfAllRanks | None = None

    def applies(self) -> bool:
        return self.model.group is not None

    def obstacle(self) -> str | None:
        assert self.model.group is not None
        heads = self.model.shape.heads * self.model.group.size
        if heads % FLASHMLA_HEADS and FLASHMLA_HEADS % heads:
            return f"FlashMLA does not take {heads} heads"
        return None

    def warm_up(self) -> None:
        device, width = self.model.device, layout.LATENT + layout.ROPE * self.model.has_rope
        q = torch.zeros(2, 2, width, dtype=torch.bfloat16, device=device)
        pack_queries(q[..., : layout.LATENT], q[..., layout.LATENT :], 2)
        if self.model.shape.kv == "FP8":
            # Triton compiles apart for some sizes and strides, so these are the true ones.
            cache = self.model.first_cache()
            page_size = self.model.backend.token_to_kv_pool.page_size
            table = self.model.backend.req_to_token.new_zeros(1, 1)
            pages = _lay_out(table, [1], page_size, len(cache))
            _widen(pages, cache, table.new_zeros(2, self.model.top_k), page_size)

    def install(self) -> None:
        model = self.model
        if model.has_sinks and model.group:
            layers = [own for own in model.layers if own.layer_id not in model.window_layers]
            self._sinks = sinks.SinksOfAllRanks(model.group, layers, model.device)

    def launch(
        self, batch: DsaBatch, layer_id: int, call: Call, out: torch.Tensor | None
    ) -> torch.Tensor:
        assert self.model.group is not None
        if self._sinks:
            if not batch.has_all_sinks:
                self._sinks.gather()
                batch.has_all_sinks = True
            call = call._replace(sinks=self._sinks.by_layer[layer_id])
        real_rows = len(batch.metadata.dsa_seqlens_expanded)
        attend = partial(self._attend_with_all_heads, batch, call)
        return attend_on_share(self.model.group, call.q_nope, call.q_rope, real_rows, attend, out)

    def _attend_with_all_heads(
        self, batch: DsaBatch, call: Call, queries: torch.Tensor, rows: slice
    ) -> torch.Tensor:
        metadata, keys, slots = batch.metadata, call.cache, call.slots[rows]
        lengths: torch.Tensor | None = metadata.dsa_cache_seqlens_int32[rows]
        if getattr(self.model.backend, "dsa_index_kpool", 1) > 1:
            # With pooled keys the open group adds columns, and its tokens may stand anywhere.
            padding = (0, -slots.shape[1] % FLASHMLA_COLUMNS)
            slots, lengths = torch.nn.functional.pad(slots, padding, value=-1), None
        if keys.dtype != torch.bfloat16:
            if batch.pages is None:
                tokens, table = metadata.indexer_seq_lens_cpu.tolist(), metadata.real_page_table
                batch.pages = _lay_out(table, tokens, metadata.page_size, len(keys))
            keys, slots = _widen(batch.pages, keys, slots, metadata.page_size)
        return _FLASHMLA(
            self.model.backend,
            q_all=queries,
            kv_cache=keys[:, None],
            v_head_dim=layout.LATENT,
            page_table_1=slots,
            sm_scale=call.scale,
            topk_length=lengths,
            **sinks.as_keyword(call.sinks),
        )


def _lay_out(table: torch.Tensor, lengths: list[int], page_size: int, cache_slots: int) -> Pages:
    """A page that several requests share is there for each, and any of its copies will do."""
    pages = torch.cat([own[: cdiv(n, page_size)] for own, n in zip(table, lengths, strict=True)])
    slots = pages[:, None] * page_size + torch.arange(
        page_size, dtype=pages.dtype, device=pages.device
    )
    places = pages.new_full((1, cdiv(cache_slots, page_size)), -1)
    places[0, pages] = torch.arange(len(pages), dtype=pages.dtype, device=pages.device)
    return Pages(slots.flatten(), places)


def _widen(
    pages: Pages, cache: torch.Tensor, slots: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the batch's keys in bf16, and `slots` as rows of them."""
    rows = gather_kv_slots(pages.places.expand(len(slots), -1), slots, page_size)
    return read_kv(cache, pages.slots), rows

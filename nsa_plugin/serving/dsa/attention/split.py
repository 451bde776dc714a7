"""Gathered prefill attention with its rows split across ranks.

Every rank would gather the same cache rows for its own few heads. Instead the ranks exchange their
queries, and each gathers for a block of rows once, with all heads, in stock's FlashMLA kernel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from nsa_plugin.kernels.attention import layout
from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.kernels.attention.parts import FLASHMLA_COLUMNS, FLASHMLA_HEADS
from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.kernels.select.slots import gather_kv_slots
from nsa_plugin.serving.dsa.attention.gathered import GatheredPrefill
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.protocols import StockMetadata
from nsa_plugin.serving.dsa.stock import BACKEND, METADATA
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.ranks.shares import attend_on_share
from nsa_plugin.serving.stock.changes import Mark
from nsa_plugin.serving.stock.seam import calls, reads

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginAttentionBackend


class _Pages(NamedTuple):
    """A batch's pages of an FP8 cache, side by side. FlashMLA's prefill kernel reads only bf16."""

    slots: torch.Tensor
    """Every slot of those pages."""
    places: torch.Tensor
    """[1, pages of the cache]: where each page is among them."""


_PAGES: Mark[_Pages] = Mark("nsa_plugin_pages")


class SplitAttention(FastFeature[DsaModel]):
    name, part = "attention rows split across ranks", "split"
    seams = (
        calls(
            f"{BACKEND}._forward_flashmla_sparse",
            "q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length",
            "It attends with all heads on this rank's rows.",
        ),
        reads(f"{METADATA}.indexer_seq_lens_cpu", "It says which pages a batch has."),
    )

    def applies(self) -> bool:
        return self.model.group is not None

    def obstacle(self) -> str | None:
        heads = self.model.shape.heads * self.model.ranks().size
        if self.model.deterministic:
            return "deterministic inference takes one kernel for every batch"
        if not self.fast.get(GatheredPrefill):
            return "prefill attention is stock's"
        if heads % FLASHMLA_HEADS and FLASHMLA_HEADS % heads:
            return f"FlashMLA does not take {heads} heads"
        return "two-batch overlap" if self.model.flags.enable_two_batch_overlap else None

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


def attend(
    backend: PluginAttentionBackend,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    metadata, group = backend.forward_metadata, backend.fast.model.group
    assert group is not None

    def with_all_heads(queries: torch.Tensor, rows: slice) -> torch.Tensor:
        keys, own_slots = cache, slots[rows]
        lengths: torch.Tensor | None = metadata.dsa_cache_seqlens_int32[rows]
        if backend.fast.model.pools_keys:
            # The open group adds columns. Without lengths, its tokens may stand anywhere.
            padding = (0, -own_slots.shape[1] % FLASHMLA_COLUMNS)
            own_slots, lengths = torch.nn.functional.pad(own_slots, padding, value=-1), None
        if cache.dtype != torch.bfloat16:
            pages = _pages_of(metadata, len(cache))
            keys, own_slots = _widen(pages, cache, own_slots, metadata.page_size)
        return backend._forward_flashmla_sparse(
            q_all=queries,
            kv_cache=keys[:, None],
            v_head_dim=layout.LATENT,
            page_table_1=own_slots,
            sm_scale=scale,
            topk_length=lengths,
        )

    backend.launched("attention", "split")
    real_rows = len(metadata.dsa_seqlens_expanded)
    return attend_on_share(group, q_nope, q_rope, real_rows, with_all_heads)


def _pages_of(metadata: StockMetadata, cache_slots: int) -> _Pages:
    pages = _PAGES.of(metadata)
    if pages is None:  # the first layer lays them out for all
        lengths = metadata.indexer_seq_lens_cpu.tolist()
        pages = _lay_out(metadata.real_page_table, lengths, metadata.page_size, cache_slots)
        _PAGES.put(metadata, pages)
    return pages


def _lay_out(table: torch.Tensor, lengths: list[int], page_size: int, cache_slots: int) -> _Pages:
    """A page that several requests share is there for each, and any of its copies will do."""
    pages = torch.cat([own[: -(-n // page_size)] for own, n in zip(table, lengths, strict=True)])
    slots = pages[:, None] * page_size + torch.arange(
        page_size, dtype=pages.dtype, device=pages.device
    )
    places = pages.new_full((1, -(-cache_slots // page_size)), -1)
    places[0, pages] = torch.arange(len(pages), dtype=pages.dtype, device=pages.device)
    return _Pages(slots.flatten(), places)


def _widen(
    pages: _Pages, cache: torch.Tensor, slots: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the batch's keys in bf16, and `slots` as rows of them."""
    rows = gather_kv_slots(pages.places.expand(len(slots), -1), slots, page_size)
    return read_kv(cache, pages.slots), rows

"""From some rows' index queries to their slots: DeepGEMM's scores, and then a top-k."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.stock.seam import Seam, Use, calls
from nsa_plugin.serving.v4.indexer.rows import Rows, score_width
from nsa_plugin.serving.v4.indexer.topk import PAGE_SIZE
from nsa_plugin.serving.v4.stock import INDEXER_MODULE, POOL

_LONG_ROWS = "It is faster than our top-k on long rows."
STOCK_TOPK = Seam(
    Use.CALL,
    f"{INDEXER_MODULE}.topk_transform_paged_v2",
    _LONG_ROWS,
    "scores, seq_lens, page_tables, out_page_indices, page_size, metadata",
    optional=True,
)
_STOCK_PLAN = Seam(
    Use.CALL, f"{INDEXER_MODULE}.plan_topk_v2", _LONG_ROWS, "seq_lens", optional=True
)
SEAMS = (
    STOCK_TOPK,
    _STOCK_PLAN,
    calls(
        f"{POOL}.get_index_k_scale_buffer",
        "layer_id, seq_len_tensor, page_indices, seq_len_sum, max_seq_len",
        "It gathers the requests' index keys.",
    ),
)
Check = Callable[..., None]
"""It is told of a call of our top-k, as `Topk.check` is from its `picked` on."""


class Selection:
    """Selects for the same rows in every layer of one batch."""

    def __init__(self, rows: Rows, row_tables: torch.Tensor, exact: bool) -> None:
        """`row_tables` is stock's page table, with one row for each of the batch's."""
        self.rows, self._exact = rows, exact
        self._page_table = row_tables.index_select(0, rows.first_rows)

    def take_all_keys(self, out: torch.Tensor) -> None:
        """No row has more keys than top-k, so any scores will do."""
        self._our_topk(torch.empty_like(out, dtype=torch.float32), slice(None), out, None)

    def select(
        self,
        pool: Any,
        layer_id: int,
        queries: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        check: Check | None,
    ) -> None:
        import deep_gemm

        rows = self.rows
        for piece in (piece for piece in rows.pieces if piece.slices):
            if not piece.keys:
                out[piece.slices[0].start : piece.slices[-1].stop] = -1
                continue
            lengths, table = rows.request_keys[piece.requests], self._page_table[piece.requests]
            codes, scales = pool.get_index_k_scale_buffer(
                layer_id, lengths, table, piece.keys, piece.longest
            )
            keys = codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[:, 0]
            for own in piece.slices:
                # Given a width, DeepGEMM writes each row's scores from column 0.
                scores = deep_gemm.fp8_mqa_logits(
                    queries[own],
                    keys,
                    weights[own, :, 0],
                    rows.starts[own],
                    rows.ends[own],
                    clean_logits=False,
                    max_seqlen_k=score_width(piece.longest),
                )
                if self._exact:
                    self._our_topk(scores, own, out, check)
                else:
                    table, plan = self._stocks_inputs[own.start]
                    STOCK_TOPK.get()(scores, rows.lengths[own], table, out[own], PAGE_SIZE, plan)
                del scores  # the next slice takes their memory

    def _our_topk(
        self, scores: torch.Tensor, own: slice, out: torch.Tensor, check: Check | None
    ) -> None:
        rows, table = self.rows, self._page_table
        by_row = {"scores": scores, "lengths": rows.lengths[own], "table_rows": rows.request[own]}
        arguments: dict[str, Any] = {"page_table": table, **by_row}
        select_topk(**arguments, k=out.shape[1], usual_length=scores.shape[1], out=out[own])
        if check:
            check(out[own], by_row, lambda row: int(rows.places[own][row]), page_table=table)

    @cached_property
    def _stocks_inputs(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """By a slice's first row: a page table for each of its rows, and stock's plan."""
        rows, plan = self.rows, _STOCK_PLAN.get()
        tables = self._page_table.index_select(0, rows.request)
        slices = (own for piece in rows.pieces for own in piece.slices)
        return {own.start: (tables[own], plan(rows.lengths[own])) for own in slices}

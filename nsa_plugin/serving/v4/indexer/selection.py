"""From some rows' index queries to their slots: DeepGEMM's scores, and then a top-k."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.selection.paged import score_width
from nsa_plugin.serving.stock.seam import calls
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.indexer.decode import PAGE_SIZE
from nsa_plugin.serving.v4.indexer.rows import Piece, plan_rows, rows_of
from nsa_plugin.serving.v4.stock import INDEXER_MODULE, POOL

if TYPE_CHECKING:
    from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection

_LONG_ROWS = "It is faster than our top-k on long rows."
STOCK_TOPK = calls(
    f"{INDEXER_MODULE}.topk_transform_paged_v2",
    "scores, seq_lens, page_tables, out_page_indices, page_size, metadata",
    _LONG_ROWS,
    optional=True,
)
STOCK_PLAN = calls(f"{INDEXER_MODULE}.plan_topk_v2", "seq_lens", _LONG_ROWS, optional=True)
SEAMS = (
    STOCK_TOPK,
    STOCK_PLAN,
    calls(
        f"{POOL}.get_index_k_scale_buffer",
        "layer_id, seq_len_tensor, page_indices, seq_len_sum, max_seq_len",
        "It gathers the requests' index keys.",
    ),
)


class _Launch(NamedTuple):
    """A slice of the rows that is scored at once, and its share of each row-wise tensor."""

    rows: slice
    starts: torch.Tensor
    ends: torch.Tensor
    lengths: torch.Tensor
    request: torch.Tensor
    for_stock: tuple[torch.Tensor, torch.Tensor] | None
    """If top-k is stock's: a page table for each row, and its plan."""


class Selection:
    """Selects for the same rows in every layer of one batch, so their views are made only once."""

    def __init__(
        self,
        topk: PrefillSelection,
        batch: V4Batch,
        places: torch.Tensor,
        row_tables: torch.Tensor,
    ) -> None:
        """`places` are the rows, on the host. `row_tables` is stock's page table for each row."""
        self._topk, self._is_exact, self._places = topk, batch.route.exact_topk, places
        model = topk.model
        self._rows = rows = plan_rows(batch.new, batch.total, places, model.gpu.sms, model.device)
        self._page_table = row_tables.index_select(0, rows.first_rows)
        self._paged = None
        if topk.paged and batch.route.needs_scores:
            self._paged = topk.paged.plan(
                batch, places, rows.lengths, rows.request, self._page_table
            )
        if self._paged:
            self._all_rows = self._launch(slice(0, len(places)))
            return
        self._pieces = [
            (
                piece,
                rows.request_keys[piece.requests],
                self._page_table[piece.requests],
                [self._launch(own) for own in piece.slices],
            )
            for piece in rows.pieces
            if piece.slices and batch.route.needs_scores
        ]

    def take_all_keys(self, batch: V4Batch, out: torch.Tensor) -> None:
        """No row has more keys than top-k, so any scores will do."""
        scores, rows = torch.empty_like(out, dtype=torch.float32), self._rows
        batch.count("top-k", "exact")
        select_topk(
            scores,
            rows.lengths,
            out.shape[1],
            page_table=self._page_table,
            table_rows=rows.request,
            usual_length=out.shape[1],
            out=out,
        )

    def select(
        self,
        batch: V4Batch,
        layer_id: int,
        queries: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`queries` and `weights` have these rows first, and may have padding after them."""
        pool = self._topk.model.backend.token_to_kv_pool
        if self._paged:
            rows, cache = self._all_rows.rows, pool.get_index_k_with_scale_buffer(layer_id)
            scores = self._paged(rows_of(queries, rows), rows_of(weights, rows), cache)
            return self._top_k(batch, layer_id, self._all_rows, scores, rows_of(out, rows))
        for piece, key_counts, table, launches in self._pieces:
            if not piece.keys:
                out[piece.slices[0].start : piece.slices[-1].stop] = -1
                continue
            codes, scales = pool.get_index_k_scale_buffer(
                layer_id, key_counts, table, piece.keys, piece.longest
            )
            keys = codes.view(torch.float8_e4m3fn), scales.view(torch.float32).view(-1)
            for launch in launches:
                own_queries, own_weights = (
                    rows_of(queries, launch.rows),
                    rows_of(weights, launch.rows),
                )
                scores = _scores(own_queries, keys, own_weights, launch, piece)
                self._top_k(batch, layer_id, launch, scores, rows_of(out, launch.rows))
                del scores  # the next slice takes their memory

    def _launch(self, own: slice) -> _Launch:
        rows, for_stock = self._rows, None
        lengths, request = rows.lengths[own], rows.request[own]
        if not self._is_exact:
            for_stock = self._page_table.index_select(0, request), STOCK_PLAN(lengths)
        return _Launch(own, rows.starts[own], rows.ends[own], lengths, request, for_stock)

    def _top_k(
        self,
        batch: V4Batch,
        layer_id: int,
        launch: _Launch,
        scores: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        if launch.for_stock:
            table, plan = launch.for_stock
            batch.count("top-k", "stock")
            STOCK_TOPK(scores, launch.lengths, table, out, PAGE_SIZE, plan)
            return
        self._topk.select(
            batch,
            layer_id,
            {"scores": scores, "lengths": launch.lengths, "table_rows": launch.request},
            {"page_table": self._page_table},
            lambda row: int(self._places[launch.rows][row]),
            k=out.shape[1],
            page_size=PAGE_SIZE,
            usual_length=scores.shape[1],
            out=out,
        )


def _scores(
    queries: torch.Tensor, keys: Any, weights: torch.Tensor, launch: _Launch, piece: Piece
) -> torch.Tensor:
    """Given a width, DeepGEMM writes each row's scores from column 0."""
    import deep_gemm

    return deep_gemm.fp8_mqa_logits(
        queries,
        keys,
        weights,
        launch.starts,
        launch.ends,
        clean_logits=False,
        max_seqlen_k=score_width(piece.longest),
    )

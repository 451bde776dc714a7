"""The indexer's selection in prefill, on all of a batch's rows or on this rank's share of them.

Every rank holds the indexer's weights and keys, and would compute the same selection. Where that
pays, each projects and scores a share of the rows, and the slots are all-gathered.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    is_in_breakable_cuda_graph,
)

from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.shares import Stripes
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.seam import calls
from nsa_plugin.serving.v4 import graphs
from nsa_plugin.serving.v4.attention import WindowPrefill
from nsa_plugin.serving.v4.indexer.rows import Rows, plan_rows, score_width
from nsa_plugin.serving.v4.indexer.topk import INDEXING, Topk
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST, ROUTE, Route, launched
from nsa_plugin.serving.v4.stock import INDEXER, POOL
from nsa_plugin.serving.verifier.spot_checks import SAMPLED_ROWS
from nsa_plugin.verify.comparison import Comparison, compare

_HOST = torch.device("cpu")


class _Plan(NamedTuple):
    """What the first layer works out for all."""

    route: Route
    rows: Rows
    page_table: torch.Tensor
    """By request."""
    stripes: Stripes | None


class PrefillSelection(Topk):
    name = "exact top-k in prefill"
    seams = (
        INDEXING,
        calls(f"{INDEXER}.compute_weights", "x, skip_scale", "It projects the heads' gates."),
        calls(f"{INDEXER}.compute_q", "q_lora, positions, weight", "It makes the FP8 queries."),
        calls(
            f"{POOL}.get_index_k_scale_buffer",
            "layer_id, seq_len_tensor, page_indices, seq_len_sum, max_seq_len",
            "It gathers the requests' index keys.",
        ),
        *graphs.SEAMS,
    )
    _plan: _Plan | None = None

    def obstacle(self) -> str | None:
        server = self.model.flags
        if not self.fast.get(WindowPrefill):
            return "stock's prefill attention needs positions as well as slots"
        if flags.has_dp_attention(server) or server.enable_two_batch_overlap:
            return "data-parallel attention and two-batch overlap rewrite their batches"
        if server.cuda_graph_config.prefill.backend not in ("disabled", "breakable"):
            return "this kind of prefill graph has no pause"
        return super().obstacle()

    def install(self) -> None:
        changes.wrap(INDEXING, _index)
        self.graphs = graphs.PrefillGraphs(self.model.runner, self.select)

    def reports(self) -> list[Report]:
        return [*super().reports(), self.graphs.report()]

    def select(self, backend: Any, indexer: Any, q_lora: torch.Tensor, gates: torch.Tensor) -> None:
        """Fill the batch's table of selected slots. Both inputs may have rows of padding."""
        tables, is_first_layer = backend.forward_metadata.core_attn_metadata, self._is_new(backend)
        plan = self._plan = self._make_plan(backend) if is_first_layer else self._plan
        assert plan is not None
        result = tables.c4_sparse_page_indices[: sum(plan.route.new)]
        launched(backend, "top-k", "exact")
        if not plan.route.needs_scores:
            if is_first_layer:  # any scores select every key, and all layers share their slots
                scores = torch.empty_like(result, dtype=torch.float32)
                self._topk(plan, plan.rows, slice(None), scores, result)
            return
        score = partial(self._score, plan, indexer, q_lora, gates, tables.positions)
        if plan.stripes is None:
            score(plan.rows, result, checked=True)
            return
        share = result.new_empty(len(plan.rows.places), result.shape[1])
        score(plan.rows, share, checked=True)
        plan.stripes.gather(share, result)
        launched(backend, "scores", "split")
        if self.checks and self.checks.covers(indexer.layer_id, len(result)):
            self._check_another_rank(plan, indexer.layer_id, score, result)

    def _is_new(self, backend: object) -> bool:
        return self._plan is None or self._plan.route is not ROUTE.of(backend)

    def _make_plan(self, backend: Any) -> _Plan:
        route, group = ROUTE.of(backend), self.model.group
        assert route is not None
        count, stripes = sum(route.new), None
        index = torch.arange(count, device=_HOST)
        if route.split_indexer and group:
            stripes = Stripes(count, group, self.model.device)
            index = stripes.rows_of(group.rank, _HOST)
        rows = self._rows(route, index)
        row_tables = backend.forward_metadata.core_attn_metadata.page_table
        return _Plan(route, rows, row_tables.index_select(0, rows.first_rows), stripes)

    def _rows(self, route: Route, index: torch.Tensor) -> Rows:
        model = self.model
        return plan_rows(route.new, route.total, index, model.card.processors, model.device)

    def _score(
        self,
        plan: _Plan,
        indexer: Any,
        q_lora: torch.Tensor,
        gates: torch.Tensor,
        positions: torch.Tensor,
        rows: Rows,
        out: torch.Tensor,
        checked: bool,
    ) -> None:
        """Write the selection of `rows` to `out`."""
        import deep_gemm

        inputs = (q_lora, positions, gates)
        queries, weights = indexer.compute_q(
            *(t.index_select(0, rows.places) if plan.stripes else t[: len(out)] for t in inputs)
        )
        for piece in (piece for piece in rows.pieces if piece.slices):
            if not piece.keys:
                out[piece.slices[0].start : piece.slices[-1].stop] = -1
                continue
            codes, scales = self.model.backend.token_to_kv_pool.get_index_k_scale_buffer(
                indexer.layer_id,
                rows.request_keys[piece.requests],
                plan.page_table[piece.requests],
                piece.keys,
                piece.longest,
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
                self._topk(plan, rows, own, scores, out, indexer.layer_id if checked else None)
                del scores  # the next slice takes their memory

    def _topk(
        self,
        plan: _Plan,
        rows: Rows,
        own: slice,
        scores: torch.Tensor,
        out: torch.Tensor,
        checked_layer: int | None = None,
    ) -> None:
        by_row = {"scores": scores, "lengths": rows.lengths[own], "table_rows": rows.request[own]}
        arguments: dict[str, Any] = {"page_table": plan.page_table, **by_row}
        select_topk(**arguments, k=out.shape[1], usual_length=scores.shape[1], out=out[own])
        if checked_layer is not None:
            self.check(
                plan.route.place,
                checked_layer,
                out[own],
                by_row,
                in_batch=lambda row: int(rows.places[own][row]),
                page_table=plan.page_table,
            )

    def _check_another_rank(
        self, plan: _Plan, layer_id: int, score: Callable[..., None], result: torch.Tensor
    ) -> None:
        """Select for the whole of another rank's share: in a smaller batch, bits could differ."""
        group, stripes = self.model.group, plan.stripes
        assert group and stripes and self.checks
        index = stripes.rows_of((group.rank + 1 + layer_id % (group.size - 1)) % group.size, _HOST)
        sample = slice(None, None, max(1, len(index) // SAMPLED_ROWS))

        def rescore() -> list[Comparison]:
            rows = self._rows(plan.route, index)
            expected = result.new_empty(len(index), result.shape[1])
            score(rows, expected, checked=False)
            name, actual = (
                f"layer {layer_id} selection of another rank",
                result[rows.places[sample]],
            )
            return [compare(plan.route.place, name, expected[sample], actual)]

        self.checks.add_rows("other ranks' selection", layer_id, index[sample].tolist(), rescore)


class SplitIndexer(FastFeature[V4Model]):
    name, part, seams = "indexer rows split across ranks", "split", ()
    mismatch = staticmethod(Topk.mismatch)

    def applies(self) -> bool:
        return self.model.group is not None and not self.model.is_draft

    def obstacle(self) -> str | None:
        return None if self.fast.get(PrefillSelection) else "top-k in prefill is stock's"


def _index(stock: Callable[..., None], backend: Any, **call: Any) -> None:
    """Store the new keys, and select: now, or in the pause that a graph makes for attention."""
    fast, batch, indexer = FAST.of(backend.model_runner), call["forward_batch"], call["c4_indexer"]
    feature = fast and fast.get(PrefillSelection)
    if not feature or batch.forward_mode in MODES:
        return stock(backend, **call)
    x = call["x"][: len(backend.forward_metadata.core_attn_metadata.positions)]
    if not call.get("skip_compressor"):
        backend.forward_indexer_compressor(x, batch, indexer.layer_id, indexer.compressor)
    front = indexer, call["q_lora"], indexer.compute_weights(x, skip_scale=True)
    if is_in_breakable_cuda_graph():
        feature.graphs.waiting = front
    else:
        feature.select(backend, *front)
    return None

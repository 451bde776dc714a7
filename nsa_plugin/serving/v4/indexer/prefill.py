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

from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.ranks.shares import Stripes
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.seam import calls
from nsa_plugin.serving.v4 import costs, graphs
from nsa_plugin.serving.v4.attention import WindowPrefill
from nsa_plugin.serving.v4.indexer import selection
from nsa_plugin.serving.v4.indexer.rows import plan_rows
from nsa_plugin.serving.v4.indexer.selection import Check, Selection
from nsa_plugin.serving.v4.indexer.topk import INDEXING, Topk
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST, ROUTE, Route, launched
from nsa_plugin.serving.v4.stock import INDEXER
from nsa_plugin.serving.verifier.spot_checks import SAMPLED_ROWS
from nsa_plugin.verify.comparison import Comparison, compare

_HOST = torch.device("cpu")


class _Plan(NamedTuple):
    """What the first layer works out for all."""

    route: Route
    own: Selection
    stripes: Stripes | None


class PrefillSelection(Topk):
    name = "exact top-k in prefill"
    seams = (
        INDEXING,
        calls(f"{INDEXER}.compute_weights", "x, skip_scale", "It projects the heads' gates."),
        calls(f"{INDEXER}.compute_q", "q_lora, positions, weight", "It makes the FP8 queries."),
        *selection.SEAMS,
        *graphs.SEAMS,
    )
    _plan: _Plan | None = None

    def obstacle(self) -> str | None:
        if not self.fast.get(WindowPrefill):
            return "stock's prefill attention needs positions as well as slots"
        return graphs.pause_obstacle(self.model) or super().obstacle()

    def install(self) -> None:
        changes.wrap(INDEXING, _index)
        self.graphs = graphs.PrefillGraphs(self.model.runner, self.select)

    def reports(self) -> list[Report]:
        longer = f"top-k in prefill past {costs.MAX_TOPK_REQUEST:,} tokens"
        left = [Report.left(longer, "stock's is faster")] * self._leaves_long_rows()
        return [*super().reports(), *left, self.graphs.report()]

    def select(self, backend: Any, indexer: Any, q_lora: torch.Tensor, gates: torch.Tensor) -> None:
        """Fill the batch's table of selected slots. Both inputs may have rows of padding."""
        tables, route = backend.forward_metadata.core_attn_metadata, ROUTE.of(backend)
        assert route is not None
        result = tables.c4_sparse_page_indices[: sum(route.new)]
        if self._plan is None or self._plan.route is not route:
            self._plan = self._make_plan(route, tables)
            launched(backend, "top-k", "exact" if self._is_exact(route) else "stock")
            if not route.needs_scores:  # and so all layers select the same slots
                self._plan.own.take_all_keys(result)
        if not route.needs_scores:
            return
        _, own, stripes = self._plan
        layer_id, inputs = indexer.layer_id, (q_lora, tables.positions, gates)

        def select_rows(chosen: Selection, check: Check | None) -> torch.Tensor:
            places = chosen.rows.places
            out = result.new_empty(len(places), result.shape[1]) if stripes else result
            rows = (
                each.index_select(0, places) if stripes else each[: len(out)] for each in inputs
            )
            queries, weights = indexer.compute_q(*rows)
            chosen.select(backend.token_to_kv_pool, layer_id, queries, weights, out, check)
            return out

        share = select_rows(
            own, partial(self.check, route.place, layer_id) if self.checks else None
        )
        if stripes:
            stripes.gather(share, result)
            launched(backend, "scores", "split")
            self._check_another_rank(tables, layer_id, partial(select_rows, check=None), result)

    def _leaves_long_rows(self) -> bool:
        """Stock's breaks ties by chance, so neither a rerun nor the verifier could repeat it."""
        model = self.model
        if model.deterministic or model.watcher or not selection.STOCK_TOPK.exists():
            return False
        return model.backend.dsa_topk_backend.should_use_topk_v2()

    def _is_exact(self, route: Route) -> bool:
        return max(route.total) <= costs.MAX_TOPK_REQUEST or not self._leaves_long_rows()

    def _make_plan(self, route: Route, tables: Any) -> _Plan:
        count, group = sum(route.new), self.model.group
        if not (route.split_indexer and group):
            places = torch.arange(count, device=_HOST)
            return _Plan(route, self._selection(route, places, tables), None)
        stripes = Stripes(count, group, self.model.device)
        places = stripes.rows_of(group.rank, _HOST)
        return _Plan(route, self._selection(route, places, tables), stripes)

    def _selection(self, route: Route, places: torch.Tensor, tables: Any) -> Selection:
        sms, device = self.model.gpu.sms, self.model.device
        rows = plan_rows(route.new, route.total, places, sms, device)
        return Selection(rows, tables.page_table, self._is_exact(route))

    def _check_another_rank(
        self,
        tables: Any,
        layer_id: int,
        select_rows: Callable[[Selection], torch.Tensor],
        result: torch.Tensor,
    ) -> None:
        """Select for the whole of another rank's share: in a smaller batch, bits could differ."""
        if not (self.checks and self.checks.covers(layer_id, len(result))):
            return
        assert self._plan and self._plan.stripes and self.model.group
        route, group = self._plan.route, self.model.group
        other = (group.rank + 1 + layer_id % (group.size - 1)) % group.size
        places = self._plan.stripes.rows_of(other, _HOST)
        sample = slice(None, None, max(1, len(places) // SAMPLED_ROWS))
        rows, name = places[sample].tolist(), f"layer {layer_id} selection of another rank"

        def rescore() -> list[Comparison]:
            expected = select_rows(self._selection(route, places, tables))
            return [compare(route.place, name, expected[sample], result[rows])]

        self.checks.add_rows("other ranks' selection", layer_id, rows, rescore)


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

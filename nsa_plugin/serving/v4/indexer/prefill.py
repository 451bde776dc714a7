"""DeepSeek-V4's selection in prefill, from the indexer's inputs to each row's slots."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.ranks.shares import Rows
from nsa_plugin.serving.selection.paged import PagedScoring
from nsa_plugin.serving.selection.topk import PrefillTopk
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls, overrides, writes
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.batch import IndexerInputs, V4Batch
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs
from nsa_plugin.serving.v4.indexer import selection
from nsa_plugin.serving.v4.indexer.decode import INDEXING, OTHER_INDEXERS, without_indexer
from nsa_plugin.serving.v4.indexer.selection import Selection
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND, INDEXER, MODULE

_INDEXER_PLANS = writes(
    f"{MODULE}.DSV4Metadata.indexer_metadata", "Our prefill reads none of its plans."
)
_POSITIONS = writes(
    f"{MODULE}.DSV4AttnMetadata.c4_sparse_raw_indices", "Our prefill needs no such table."
)
_WIDE_TABLES = tuple(
    writes(f"{MODULE}.DSV4AttnMetadata.{name}", "A prefill graph lets go of it after its replay.")
    for name in ("page_table", "c128_page_indices")
)
Queries = Callable[[Rows | None], tuple[torch.Tensor, torch.Tensor]]
"""It gives the index queries and the heads' weights of some rows, or with None of all."""


class PrefillSelection(PrefillTopk[V4Model]):
    """It needs our attention, since stock's needs positions as well as slots."""

    needs, conflicts = (AttentionInGraphs,), OTHER_INDEXERS
    seams = (
        INDEXING,
        overrides(
            f"{BACKEND}._build_forward_metadata",
            "forward_batch, max_seq_len_override, use_prefill_cuda_graph, ...",
            "A prefill graph's tables get the width of the live requests.",
        ),
        calls(f"{INDEXER}.compute_weights", "x, skip_scale", "It projects the heads' gates."),
        calls(f"{INDEXER}.compute_q", "q_lora, positions, weight", "It makes the FP8 queries."),
        *selection.SEAMS,
        _INDEXER_PLANS,
        _POSITIONS,
        *_WIDE_TABLES,
    )
    max_tokens = costs.MAX_TOPK_REQUEST
    select_on_share: Callable[..., None] | None = None
    """The feature that splits rows puts itself here."""
    paged: PagedScoring | None = None
    """So does the one that scores few rows in their pages."""
    _graph_tables: Any = None
    """Those of the prefill graph that ran last."""

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def obstacle(self) -> str | None:
        return without_indexer(self.model)

    def install(self) -> None:
        self._has_stock_topk = selection.STOCK_TOPK.exists() and selection.STOCK_PLAN.exists()

    def stock_has_long_row_kernel(self, backend: Any) -> bool:
        return self._has_stock_topk and backend.dsa_topk_backend.should_use_topk_v2()

    def build_tables(
        self,
        build: Callable[..., Any],
        batch: V4Batch,
        forward_batch: ForwardBatch,
        options: dict[str, Any],
    ) -> Any:
        """Have stock `build` a prefill's metadata, without what only its own indexer needs."""
        if options.get("use_prefill_cuda_graph"):
            options["max_seq_len_override"] = batch.longest
            # Otherwise the graph of each size would keep tables of up to 400 MiB.
            for table in _WIDE_TABLES if self._graph_tables else ():
                changes.write(self._graph_tables, table, None)
        metadata = build(forward_batch, **options)
        changes.write(metadata, _INDEXER_PLANS, None)
        changes.write(metadata.core_attn_metadata, _POSITIONS, None)
        return metadata

    def index(
        self, batch: V4Batch, tables: Any, indexer: Any, x: torch.Tensor, q_lora: torch.Tensor
    ) -> None:
        """Select for a layer: now, or in the break that a graph makes for attention."""
        inputs = IndexerInputs(indexer, q_lora, indexer.compute_weights(x, skip_scale=True))
        if context.IN_BREAKABLE_GRAPH():
            batch.before_break = partial(self._before_break, tables, inputs)
        else:
            self._project_and_select(batch, tables, *inputs)

    def _before_break(self, tables: Any, inputs: IndexerInputs, captures_queries: bool) -> tuple:
        if not captures_queries:
            return (self._in_replay, self._project_and_select, *inputs)
        queries = _project(inputs.indexer, inputs.q_lora, tables.positions, inputs.gates)
        return (self._in_replay, self._select_projected, inputs.indexer.layer_id, *queries)

    def _in_replay(
        self, batch: V4Batch, tables: Any, select: Callable[..., None], *inputs: object
    ) -> None:
        self._graph_tables = tables
        select(batch, tables, *inputs)

    def _project_and_select(
        self, batch: V4Batch, tables: Any, indexer: Any, q_lora: torch.Tensor, gates: torch.Tensor
    ) -> None:
        def queries(rows: Rows | None) -> tuple[torch.Tensor, torch.Tensor]:
            inputs = (q_lora, tables.positions, gates)
            own = (rows.of_tensor(each) if rows else each[: batch.rows] for each in inputs)
            return _project(indexer, *own)

        self._select(batch, tables, indexer.layer_id, queries)

    def _select_projected(
        self, batch: V4Batch, tables: Any, layer_id: int, codes: torch.Tensor, weights: torch.Tensor
    ) -> None:
        def queries(rows: Rows | None) -> tuple[torch.Tensor, torch.Tensor]:
            return (rows.of_tensor(codes), rows.of_tensor(weights)) if rows else (codes, weights)

        self._select(batch, tables, layer_id, queries)

    def _select(self, batch: V4Batch, tables: Any, layer_id: int, queries: Queries) -> None:
        """Fill the batch's table of selected slots."""
        result = tables.c4_sparse_page_indices
        if result.shape[0] != batch.rows:
            result = result[: batch.rows]
        batch.page_table = tables.page_table
        if batch.split and self.select_on_share:
            return self.select_on_share(batch, layer_id, queries, result)
        if batch.selection is None:
            places = torch.arange(batch.rows, device="cpu")
            batch.selection = Selection(self, batch, places, tables.page_table)
            if not batch.route.needs_scores:  # and so all layers select the same slots
                batch.selection.take_all_keys(batch, result)
        if batch.route.needs_scores:
            batch.selection.select(batch, layer_id, *queries(None), result)


def _project(indexer: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`inputs` are the queries' latent, the positions and the gates."""
    codes, weights = indexer.compute_q(*inputs)
    return codes, weights[:, :, 0]

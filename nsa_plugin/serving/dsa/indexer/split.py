"""DeepSeek's indexer on this rank's share of a prefill's rows. `selection/split.py` says why."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.indexer.topk import Select, TopkPrefill
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, METADATA
from nsa_plugin.serving.ranks.shares import Rows
from nsa_plugin.serving.selection.split import SplitSelection
from nsa_plugin.serving.stock.seam import fields, reads

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.indexer.routed import RoutedMetadata

_ROW_FIELDS = ("dsa_seqlens_expanded", "token_to_batch_idx", "topk_indices_offset")
"""With the pair in `indexer_k_start_end`, the row-wise metadata that scores and top-k read."""


class SplitIndexer(SplitSelection[DsaModel]):
    needs = (TopkPrefill,)
    seams = (
        *(
            reads(f"{METADATA}.{field}", "It is cut to a rank's rows.")
            for field in ("indexer_k_start_end", *_ROW_FIELDS)
        ),
        *fields(INDEXER, "n_heads", "The scores' cost follows it."),
    )

    def obstacle(self) -> str | None:
        return None if self.model.indexers else "the model has no indexer of DeepSeek's"

    def install(self) -> None:
        topk = self.model.get(TopkPrefill)
        assert topk is not None, "we need it"
        topk.select_on_share = self._select_on_share

    def wins(self, batch: DsaBatch) -> bool:
        lengths, heads = self.model.lengths(batch), self.model.indexers[0].n_heads
        return lengths.needs_scores and costs.splitting_scores_wins(
            lengths, heads, self.model.ranks
        )

    def cut(self, batch: DsaBatch, rows: Rows) -> object:
        """Return stock's metadata for some of its rows.

        Stock's older top-k kernels find a row's request by its place, which would now be wrong.
        They are never chosen for a share, and without their inputs they could only fail.
        """
        whole: Any = batch.metadata
        by_row = {field: getattr(whole, field) for field in _ROW_FIELDS}
        return replace(
            whole,
            **{name: rows.of_tensor(each) for name, each in by_row.items() if each is not None},
            indexer_k_start_end=tuple(map(rows.of_tensor, whole.indexer_k_start_end)),
            cu_seqlens_q=None,
            page_table_1=None,
        )

    def _select_on_share(
        self,
        select: Select,
        queries: torch.Tensor,
        weights: torch.Tensor,
        metadata: RoutedMetadata,
        result: torch.Tensor,
    ) -> None:
        """Fill the real rows of `result` in place: a graph's next segment reads that address."""

        def select_rows(rows: Rows, cut: object) -> torch.Tensor:
            own = replace(metadata, attn_metadata=cut, batch_rows=rows.on_host)  # type: ignore[call-arg]
            out = result.new_empty(len(rows.on_host), result.shape[1])
            select(rows.of_tensor(queries), rows.of_tensor(weights), own, out)
            return out

        real = len(metadata.get_seqlens_expanded())
        self.select(metadata.batch, metadata.layer_id, select_rows, real, result[:real])

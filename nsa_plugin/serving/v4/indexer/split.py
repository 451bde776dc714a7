"""DeepSeek-V4's indexer on this rank's share of a prefill's rows. `selection/split.py` says why."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.feature import M
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.ranks.shares import Rows, Stripes
from nsa_plugin.serving.selection.split import SplitSelection
from nsa_plugin.serving.stock import invariance
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection, Queries
from nsa_plugin.serving.v4.indexer.selection import Selection
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.verifier.checks import SAMPLED_ROWS
from nsa_plugin.verify.comparison import Comparison


class SplitQueries(SplitSelection[M]):
    """A rank also projects the index queries of only its share."""

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def sample(self, stripes: Stripes, layer_id: int) -> tuple[torch.Tensor, slice]:
        """Take the whole of another rank's share: in a smaller batch, queries could round apart."""
        group = self.group
        places = stripes.rows_of((group.rank + 1 + layer_id % (group.size - 1)) % group.size)
        return places, slice(None, None, max(1, len(places) // SAMPLED_ROWS))

    def compare(
        self,
        batch: Any,
        name: str,
        cut: Any,
        select: Callable[[], torch.Tensor],
        actual: torch.Tensor,
    ) -> Comparison:
        """The queries must come from the same product as the other rank's did."""
        if self.model.deterministic:
            select = invariance.invariant_operators()(select)
        return super().compare(batch, name, cut, select, actual)


class SplitIndexer(SplitQueries[V4Model]):
    needs = (PrefillSelection,)

    def install(self) -> None:
        topk = self.model.get(PrefillSelection)
        assert topk is not None, "we need it"
        self._topk, topk.select_on_share = topk, self._select_on_share

    def wins(self, batch: V4Batch) -> bool:
        model, heads = self.model, self.model.indexers[0].n_heads
        return costs.splitting_scores_wins(batch.new, batch.total, model.top_k, heads, model.ranks)

    def cut(self, batch: V4Batch, rows: Rows) -> Selection:
        return Selection(self._topk, batch, rows.on_host, batch.page_table)

    def _select_on_share(
        self, batch: V4Batch, layer_id: int, queries: Queries, result: torch.Tensor
    ) -> None:
        def select_rows(rows: Rows, selection: Selection) -> torch.Tensor:
            out = result.new_empty(rows.on_host.shape[0], result.shape[1])
            selection.select(batch, layer_id, *queries(rows), out)
            return out

        self.select(batch, layer_id, select_rows, batch.rows, result)

"""V4.1's indexer on this rank's share of a prefill's rows. `selection/split.py` says why.

Every layer deals the rows alike, so a row's candidates never leave the rank that published them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.ranks.shares import Rows
from nsa_plugin.serving.selection.split import RowSplit
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.indexer.split import SplitQueries
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.v41_indexer.keys import SeenKeys
from nsa_plugin.serving.v4.v41_indexer.prefill import Fp4Prefill, Project

_EARLY_RATIO = 2
"""That of the layers which have all of a batch's rows, even under bounded replay."""


class Fp4Split(SplitQueries[V41Model]):
    needs = (Fp4Prefill,)

    def install(self) -> None:
        selection = self.model.get(Fp4Prefill)
        assert selection is not None, "we need it"
        self._selection, selection.split = selection, self
        layers = self.model.indexed_layers
        self._among_candidates = {each.layer_id for each in layers if each.indexer.uses_candidates}

    def wins(self, batch: V4Batch) -> bool:
        return batch.longest // _EARLY_RATIO > self.model.top_k and self._wins(batch, _EARLY_RATIO)

    def route_tail(self, whole: V4Batch, tail: V4Batch, layer_id: int) -> None:
        """Only the tail's first layer scores whole rows, but each of its layers would all-gather.

        The ranks have compared their pages if they split the earlier layers.
        """
        layers = sum(each >= layer_id for each in self.model.selecting_layers)
        if whole.split and whole.split.stripes and self._wins(tail, layers):
            tail.split = RowSplit(checksum=None)

    def cut(self, batch: V4Batch, rows: Rows) -> dict[int, SeenKeys]:
        return self._selection.seen_by(batch, rows.on_host)

    def can_recheck(self, layer_id: int) -> bool:
        return layer_id not in self._among_candidates

    def select_on_share(
        self, batch: V4Batch, layer: Any, project: Project, result: torch.Tensor
    ) -> None:
        def select_rows(rows: Rows, keys: dict[int, SeenKeys]) -> torch.Tensor:
            out, own = result.new_empty(len(rows.on_host), result.shape[1]), partial(project, rows)
            self._selection.select_for(batch, layer, keys[layer.compress_ratio], own, out)
            return out

        self.select(batch, layer.layer_id, select_rows, batch.rows, result)

    def _wins(self, batch: V4Batch, tokens_per_score: int) -> bool:
        model, heads = self.model, self.model.indexers[0].n_heads
        return costs.splitting_scores_wins(
            batch.new, batch.total, model.top_k, heads, model.ranks, tokens_per_score
        )

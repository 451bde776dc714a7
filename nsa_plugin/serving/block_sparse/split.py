"""Blocks selected for this rank's share of a prefill's rows. `selection/split.py` says why."""

from __future__ import annotations

import torch

from nsa_plugin.serving.block_sparse import costs
from nsa_plugin.serving.block_sparse.batch import BlockBatch, Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel
from nsa_plugin.serving.block_sparse.sparse import BlockPrefill
from nsa_plugin.serving.launch import DATA_PARALLEL_ATTENTION
from nsa_plugin.serving.ranks.shares import Rows, to_device
from nsa_plugin.serving.selection.split import SplitSelection


class SplitBlocks(SplitSelection[BlockSparseModel]):
    """Ranks exchange a request's block numbers, which each turns into slots of its own."""

    needs = (BlockPrefill,)
    conflicts = (*SplitSelection.conflicts, DATA_PARALLEL_ATTENTION)
    exchanges_slots = False

    def applies(self) -> bool:
        return super().applies() and self.sharers > 1

    @property
    def sharers(self) -> int:
        return self.model.ranks_per_selection

    def install(self) -> None:
        prefill = self.model.get(BlockPrefill)
        assert prefill is not None, "we need it"
        self._prefill, prefill.split = prefill, self

    def wins(self, batch: BlockBatch) -> bool:
        model = self.model
        return costs.split_wins(batch.new, batch.total, model.rule, self.sharers, model.ranks)

    def cut(self, batch: BlockBatch, rows: Rows) -> Tables:
        ends = torch.tensor(batch.new, device="cpu").cumsum(0)
        requests = torch.searchsorted(ends, rows.on_host, right=True)
        positions = (torch.tensor(batch.total, device="cpu") - ends)[requests] + rows.on_host
        own_ends = torch.searchsorted(rows.on_host, ends)
        both = torch.cat([positions, own_ends.new_zeros(1), own_ends]).int()
        both, count = to_device(both, self.model.device), len(positions)
        return batch.tables._replace(positions=both[:count], cu_rows=both[count:])

    def select_blocks(
        self, batch: BlockBatch, layer_id: int, q: torch.Tensor, keys: torch.Tensor
    ) -> torch.Tensor:
        """Return [1, rows, n]: ranks that repeat a selection have only that one."""

        def select_rows(rows: Rows, tables: Tables) -> torch.Tensor:
            return self._prefill.select_rows(rows.of_tensor(q), keys, tables)[0]

        return self.select(batch, layer_id, select_rows, batch.rows)[None]

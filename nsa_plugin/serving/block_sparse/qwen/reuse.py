"""Qwen's draft steps select nothing. They reuse the selection of the last accepted token."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.serving.block_sparse.qwen import stock
from nsa_plugin.verify.block_selection import Rule

_Stock: Any = stock.SHARED_CLASS.get()


class ReusedBlocks(_Stock):
    """A step also attends to every token since that one. Those follow its open block.

    So a few more blocks are kept with the selection, and attention stops at each row's position.
    """

    def setup(self, rule: Rule) -> None:
        """Stands in for a constructor. A request that has no selection yet attends to nothing."""
        self._block_size, later = rule.block_size, cdiv(self.tail_width, rule.block_size)
        self._later = torch.arange(later, dtype=torch.int32, device=self.indices.device)
        self._kept = self.indices.fill_(-1)[:, :, : rule.width + later]

    def capture(
        self,
        topk_indices: torch.Tensor,
        req_pool_indices: torch.Tensor,
        captured_lens: torch.Tensor,
        layer_id: int,
    ) -> None:
        later = (captured_lens[:, None] + (self._block_size - 1)) // self._block_size + self._later
        blocks = torch.cat([topk_indices, later], 1)
        super().capture(blocks, req_pool_indices, captured_lens, layer_id)

    def lookup(
        self, req_pool_indices: torch.Tensor, current_positions: torch.Tensor, layer_id: int
    ) -> torch.Tensor:
        return self._kept[self.layer_slots[layer_id]].index_select(0, req_pool_indices)

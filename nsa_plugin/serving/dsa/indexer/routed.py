"""What one layer's indexer knows of its batch, with our route behind its top-k."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.indexer.topk import TRANSFORM
from nsa_plugin.serving.selection.topk import ExactTopk

_Stock: Any = TRANSFORM.owner


@dataclass(frozen=True, kw_only=True)
class RoutedMetadata(_Stock):
    batch: DsaBatch
    layer_id: int
    exact_topk: ExactTopk | None
    """Without it, top-k is stock's."""
    result: torch.Tensor | None = None
    """In prefill: where stock would copy the selection."""
    batch_rows: torch.Tensor | None = None
    """If the metadata describes only some of the batch's rows: which ones."""

    def topk_transform(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        transform = self._select if self.exact_topk else super().topk_transform
        return transform(*args, **kwargs)

    def _select(
        self,
        logits: torch.Tensor,
        topk: int,
        ks: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        ke_offset: torch.Tensor | None = None,
        batch_idx_list: torch.Tensor | None = None,
        topk_indices_offset_override: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """If memory is short, stock passes a slice of the rows, and of each row-wise tensor."""
        tables, lengths = self.attn_metadata, self.get_seqlens_expanded()
        first = 0 if ke_offset is None else ke_offset.storage_offset() - lengths.storage_offset()
        rows = slice(first, first + len(logits))
        by_row, shared = {"scores": logits, "lengths": lengths[rows]}, {}
        if ks is not None:
            by_row["starts"] = ks
        if self.force_unfused_topk:
            pass  # the result is positions
        elif self.topk_transform_method is stock.TOPK_FORMS.get().RAGGED:
            by_row["offsets"] = tables.topk_indices_offset[rows]
        elif tables.token_to_batch_idx is None:
            by_row["page_table"] = tables.real_page_table[rows]
        else:
            by_row["table_rows"] = tables.token_to_batch_idx[rows]
            shared["page_table"] = tables.real_page_table
        assert self.exact_topk is not None
        return self.exact_topk.select(
            self.batch,
            self.layer_id,
            by_row,
            shared,
            partial(self._row_in_batch, first),
            k=topk,
            page_size=tables.page_size,
            usual_length=None if ks is None else tables.max_seq_len_k,
            out=None if self.result is None else self.result[rows],
        )

    def _row_in_batch(self, first: int, row: int) -> int:
        return first + row if self.batch_rows is None else int(self.batch_rows[first + row])

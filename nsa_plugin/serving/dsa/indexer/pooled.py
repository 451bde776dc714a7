"""GLM-5.3-Flash's indexer, which pools its keys, on this rank's share of a prefill's rows.

It scores groups of four tokens, and stock's top-k names each chosen group's tokens and appends
those of the open group. That kernel stays.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.attention.gathered import ROUTING
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.indexer.topk import SELECTING, is_routed
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.ranks.shares import Rows
from nsa_plugin.serving.selection.split import SplitSelection
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import fields, reads, wraps
from nsa_plugin.verify.attention import compare_pooled_selections
from nsa_plugin.verify.comparison import Comparison

SINCE = "0.5.22"
"""Earlier releases lack the model, or keep its index keys in other pages."""
_INDEXER, _PLAN = "sglang.srt.models.deepseek_v2.IndexerKPool", f"{stock.MODULE}.KPoolExtendPlan"
_SELECTION = wraps(
    f"{_INDEXER}._get_topk_ragged_kpool_plan",
    "forward_batch, layer_id, q_fp8, weights, metadata",
    "A rank can be given a share of the rows.",
    since=SINCE,
)
_TOPK = wraps(
    f"{_INDEXER}._topk_from_kpool_logits",
    "logits, ...",
    "The verifier judges other ranks' selections by this rank's scores.",
    since=SINCE,
)
_ROW_FIELDS = (
    "seq_lens_expanded",
    "pooled_seq_lens_expanded",
    "ragged_q_ks",
    "ragged_q_ke",
    "ragged_paged_page_table_row_index",
)
"""With the batch's `topk_indices_offset`, the row-wise metadata that scores and top-k read."""


class SplitPooledIndexer(SplitSelection[DsaModel]):
    seams = (
        *SELECTING,
        *ROUTING,
        _SELECTION,
        _TOPK,
        *fields(_INDEXER, "n_heads, index_kpool", "The scores' cost follows them.", since=SINCE),
        *(reads(f"{_PLAN}.{f}", "It is cut to a rank's rows.", since=SINCE) for f in _ROW_FIELDS),
    )
    _scores: list[torch.Tensor] | None = None
    """While the verifier selects for its sample, the scores that top-k is given."""

    def obstacle(self) -> str | None:
        if not all(hasattr(layer.indexer, _SELECTION.name) for layer in self.model.selecting):
            return "the indexer is not GLM-5.3-Flash's"
        return self.model.unfused_topk()

    def install(self) -> None:
        for layer in self.model.selecting:
            changes.wrap_on(layer.indexer, _SELECTION, self._select)
            if self.model.watcher:
                changes.wrap_on(layer.indexer, _TOPK, self._note_scores)

    def wins(self, batch: DsaBatch) -> bool:
        indexer, lengths = self.model.selecting[0].indexer, self.model.lengths(batch)
        return lengths.needs_scores and costs.splitting_scores_wins(
            lengths, indexer.n_heads, self.model.ranks, indexer.index_kpool
        )

    def cut(self, batch: DsaBatch, rows: Rows) -> object:
        """Return stock's metadata with what scores and top-k read of it cut to some rows."""

        def own(tensor: torch.Tensor | None) -> torch.Tensor | None:
            return None if tensor is None else rows.of_tensor(tensor)

        whole: Any = batch.metadata
        plan = whole.kpool_extend_plan
        plan = replace(plan, **{field: own(getattr(plan, field)) for field in _ROW_FIELDS})
        offsets = own(whole.topk_indices_offset)
        return replace(whole, kpool_extend_plan=plan, topk_indices_offset=offsets)

    def compare(
        self,
        batch: DsaBatch,
        name: str,
        cut: Any,
        select: Callable[[], torch.Tensor],
        actual: torch.Tensor,
    ) -> Comparison:
        """Stock's top-k breaks ties by chance, so selections are compared by this rank's scores."""
        self._scores = []
        try:
            expected, scores = select(), torch.cat(self._scores)
        finally:
            self._scores = None
        plan, pool = cut.kpool_extend_plan, self.model.backend.dsa_index_kpool
        names, token_scores = [], []
        for row, length in enumerate(plan.seq_lens_expanded.tolist()):
            if cut.topk_indices_offset is None:
                request = plan.ragged_paged_page_table_row_index[row]
                names.append(plan.ragged_paged_page_table[request, :length])
            else:
                names.append(cut.topk_indices_offset[row] + torch.arange(length).to(actual))
            groups = scores[row, plan.ragged_q_ks[row] :][: length // pool].repeat_interleave(pool)
            token_scores.append(
                torch.nn.functional.pad(groups, (0, length % pool), value=torch.inf)
            )
        return compare_pooled_selections(batch.place, name, names, token_scores, expected, actual)

    def _select(
        self,
        stock_select: Callable[..., torch.Tensor],
        forward_batch: ForwardBatch,
        layer_id: int,
        q_fp8: torch.Tensor,
        weights: torch.Tensor,
        metadata: Any,
    ) -> torch.Tensor:
        if not (is_routed(metadata) and metadata.batch.split):
            return stock_select(forward_batch, layer_id, q_fp8, weights, metadata)

        def select_rows(rows: Rows, cut: object) -> torch.Tensor:
            own = rows.of_tensor(q_fp8), rows.of_tensor(weights)
            return stock_select(forward_batch, layer_id, *own, replace(metadata, attn_metadata=cut))

        real = len(metadata.attn_metadata.kpool_extend_plan.seq_lens_expanded)
        result = self.select(metadata.batch, layer_id, select_rows, real)
        padding = (0, 0, 0, len(q_fp8) - real)
        return torch.nn.functional.pad(result, padding, value=-1) if padding[-1] else result

    def _note_scores(
        self, topk: Callable[..., object], logits: torch.Tensor, **call: Any
    ) -> object:
        if self._scores is not None:
            self._scores.append(logits.clone())  # top-k may overwrite some
        return topk(logits, **call)

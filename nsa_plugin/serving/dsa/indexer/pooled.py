"""GLM-5.3-Flash's indexer, which pools its keys, with its prefill rows split across ranks.

It scores groups of four tokens, and stock's top-k names each chosen group's tokens and appends
those of the open group. That kernel stays. As in `split.py`, each rank selects for a share of the
rows, and the selection is all-gathered.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.indexer.prefill import SplitIndexer
from nsa_plugin.serving.dsa.indexer.topk import SELECTING, RoutedMetadata
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.ranks.shares import Stripes
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import Seam, Use, wraps
from nsa_plugin.serving.verifier.spot_checks import SAMPLED_ROWS
from nsa_plugin.verify.attention import compare_pooled_selections
from nsa_plugin.verify.comparison import Comparison

# Both classes are named through modules that SGLang 0.5.17 has too, though it has neither class.
_INDEXER, _PLAN = "sglang.srt.models.deepseek_v2.IndexerKPool", f"{stock.MODULE}.KPoolExtendPlan"
_SELECTION = wraps(
    f"{_INDEXER}._get_topk_ragged_kpool_plan",
    "forward_batch, layer_id, q_fp8, weights, metadata",
    "A rank can be given a share of the rows.",
    optional=True,
)
_TOPK = wraps(
    f"{_INDEXER}._topk_from_kpool_logits",
    "logits, ...",
    "The verifier judges other ranks' selections by this rank's scores.",
    optional=True,
)
_ROW_FIELDS = (
    "seq_lens_expanded",
    "pooled_seq_lens_expanded",
    "ragged_q_ks",
    "ragged_q_ke",
    "ragged_paged_page_table_row_index",
)
"""With the batch's `topk_indices_offset`, the row-wise metadata that scores and top-k read."""
_OWN_SEAMS = (
    _SELECTION,
    _TOPK,
    *(
        Seam(Use.READ, f"{_PLAN}.{field}", "It is cut to a rank's rows.", optional=True)
        for field in _ROW_FIELDS
    ),
)
_SelectRows = Callable[[torch.Tensor, object], torch.Tensor]
"""It takes some of the batch's rows and stock's metadata for them, and returns their selection."""


class _Share(NamedTuple):
    stripes: Stripes
    metadata: object


_SHARE: changes.Mark[_Share] = changes.Mark("nsa_plugin_pooled_share")


class SplitPooledIndexer(FastFeature[DsaModel]):
    name, part, seams = SplitIndexer.name, "split", (*SELECTING, *_OWN_SEAMS)
    _scores: list[torch.Tensor] | None = None
    """While the verifier selects for its sample, the scores that top-k is given."""

    def applies(self) -> bool:
        return self.model.group is not None

    def obstacle(self) -> str | None:
        if missing := [seam.path for seam in _OWN_SEAMS if not seam.exists()]:
            return f"this SGLang has no {missing[0]}"
        if not self.model.backend.use_fused_topk:
            return "unfused top-k"
        return "two-batch overlap" if self.model.flags.enable_two_batch_overlap else None

    def install(self) -> None:
        for layer in self.model.selecting:
            changes.wrap_on(layer.indexer, _SELECTION, self._select)
            if self.model.watcher:
                changes.wrap_on(layer.indexer, _TOPK, self._note_scores)

    def serves(self, batch: costs.Prefill) -> bool:
        indexer, ranks = self.model.selecting[0].indexer, self.model.ranks()
        return batch.needs_scores and costs.splitting_scores_wins(
            batch, indexer.n_heads, ranks, indexer.index_kpool
        )

    def _select(
        self,
        stock_select: Callable[..., torch.Tensor],
        batch: ForwardBatch,
        layer_id: int,
        queries: torch.Tensor,
        weights: torch.Tensor,
        metadata: object,
    ) -> torch.Tensor:
        if not (isinstance(metadata, RoutedMetadata) and metadata.selecting.route.split_indexer):
            return stock_select(batch, layer_id, queries, weights, metadata)

        def select_rows(rows: torch.Tensor, cut: object) -> torch.Tensor:
            own = queries.view(torch.uint8).index_select(0, rows).view(queries.dtype)
            routed = metadata.changed(attn_metadata=cut)
            return stock_select(batch, layer_id, own, weights.index_select(0, rows), routed)

        stripes, cut = self._share_of(metadata.attn_metadata)
        share = select_rows(stripes.own, cut)
        result = share.new_empty(len(queries), share.shape[1])
        result[stripes.rows :].fill_(-1)
        stripes.gather(share, result[: stripes.rows])
        backend, checks = metadata.selecting.backend, metadata.selecting.checks
        backend.launched("scores", "split")
        if not (checks and checks.covers(layer_id, stripes.rows)):
            return result
        if rows := stripes.others_rows(SAMPLED_ROWS):
            rescore = partial(self._rescore, select_rows, metadata, result, rows)
            checks.add_rows("other ranks' selection", layer_id, rows, rescore)
        return result

    def _share_of(self, batch: Any) -> _Share:
        share = _SHARE.of(batch)
        if share is None:  # the first layer cuts it for all
            lengths = batch.kpool_extend_plan.seq_lens_expanded
            assert self.model.group is not None
            stripes = Stripes(len(lengths), self.model.group, lengths.device)
            share = _Share(stripes, _cut(batch, stripes.own))
            _SHARE.put(batch, share)
        return share

    def _note_scores(
        self, topk: Callable[..., object], logits: torch.Tensor, **call: Any
    ) -> object:
        if self._scores is not None:
            self._scores.append(logits.clone())  # top-k may overwrite some
        return topk(logits, **call)

    def _rescore(
        self,
        select_rows: _SelectRows,
        metadata: RoutedMetadata,
        result: torch.Tensor,
        rows: list[int],
    ) -> list[Comparison]:
        """Select here for rows that came from other ranks, and compare by this rank's scores."""
        index = torch.tensor(rows, device=result.device)
        sample: Any = _cut(metadata.attn_metadata, index)
        self._scores = []
        try:
            expected, scores = select_rows(index, sample), torch.cat(self._scores)
        finally:
            self._scores = None
        plan, pool = sample.kpool_extend_plan, self.model.backend.dsa_index_kpool
        names, token_scores = [], []
        for row, length in enumerate(plan.seq_lens_expanded.tolist()):
            if sample.topk_indices_offset is None:
                request = plan.ragged_paged_page_table_row_index[row]
                names.append(plan.ragged_paged_page_table[request, :length])
            else:
                names.append(sample.topk_indices_offset[row] + torch.arange(length).to(result))
            groups = scores[row, plan.ragged_q_ks[row] :][: length // pool].repeat_interleave(pool)
            token_scores.append(
                torch.nn.functional.pad(groups, (0, length % pool), value=torch.inf)
            )
        name = f"layer {metadata.selecting.layer_id} selection of another rank"
        place = metadata.selecting.place
        return [
            compare_pooled_selections(place, name, names, token_scores, expected, result[index])
        ]


def _cut(batch: Any, rows: torch.Tensor) -> object:
    """Return stock's metadata with what scores and top-k read of it cut to some rows."""

    def own(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else tensor[rows]

    plan = batch.kpool_extend_plan
    plan = dataclasses.replace(plan, **{field: own(getattr(plan, field)) for field in _ROW_FIELDS})
    return dataclasses.replace(
        batch, kpool_extend_plan=plan, topk_indices_offset=own(batch.topk_indices_offset)
    )

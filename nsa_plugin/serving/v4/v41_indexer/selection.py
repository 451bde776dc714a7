"""From some rows' index queries to their slots, by stock's rule, in decode and prefill alike.

A layer selects the best of all keys that a row sees. One such layer also publishes the row's best
blocks of 8 keys, and always its newest. The layers after it score only those candidates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from nsa_plugin.kernels.layouts import INDEX_FP4
from nsa_plugin.kernels.select.blocks import block_maxima, gather_blocks
from nsa_plugin.kernels.select.fp4_portable import BLOCK_KEYS
from nsa_plugin.kernels.select.fp4_scores import fp4_index_scores
from nsa_plugin.kernels.select.topk import MAX_K, select_topk
from nsa_plugin.serving.launch import TWO_BATCH_OVERLAP, Conflict, Launch
from nsa_plugin.serving.selection.topk import ExactTopk
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.indexer.decode import OTHER_TOPK, without_indexer
from nsa_plugin.serving.v4.indexer.rows import rows_of
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.v41_indexer import stock
from nsa_plugin.serving.v4.v41_indexer.keys import Candidates, Piece, SeenKeys
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.selection import compare_among_candidates, compare_selection

Projected = tuple[torch.Tensor, torch.Tensor]
"""Some rows' index queries, and their heads' weights."""
# The next layer writes its selection in the same place.
_FULL = Op("selection", "selection", compare_selection, may_hold=False)
_PUBLISHING = _FULL._replace(name="candidate blocks")
_AMONG = Op("selection among candidates", "selection", compare_among_candidates, may_hold=False)


class Fp4Selection(ExactTopk[V41Model]):
    conflicts: ClassVar[tuple[Conflict, ...]] = (*OTHER_TOPK, TWO_BATCH_OVERLAP)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def obstacle(self) -> str | None:
        if reason := without_indexer(self.model):
            return reason
        layers, first = self.model.indexed_layers, self.model.indexers[0]
        self.pool = self.model.backend.token_to_kv_pool
        self.page_size = self.pool.get_index_k_page_size(layers[0].compress_ratio)
        self._top_k, self._heads = self.model.top_k, first.n_heads
        ratios = {
            layer.compress_ratio
            for layer in layers
            if layer.indexer.is_candidate_source or layer.indexer.uses_candidates
        }
        self._blocks = first.candidate_topk_blocks if ratios else self._top_k + 1
        obstacles = {
            "our kernel is for index keys of 128 channels": (
                first.index_head_dim != INDEX_FP4.channels
            ),
            "our candidates are blocks of 8 keys, all of one ratio": (
                len(ratios) > 1 or (ratios and first.candidate_block_size != BLOCK_KEYS)
            ),
            f"we need more candidate blocks than top-k, and at most {MAX_K:,}": (
                not self._top_k < self._blocks <= MAX_K
            ),
        }
        return next((reason for reason, is_present in obstacles.items() if is_present), None)

    def warm_up(self) -> None:
        """Rows that see no key launch the same kernels as any others."""
        super().warm_up()
        layer_id, device = self.model.selecting_layers[0], self.model.device
        cache = self.pool.get_index_k_with_scale_buffer(layer_id)
        for rows in stock.WARM_UP_ROWS:
            q = cache.new_zeros(rows, self._heads, INDEX_FP4.channels, dtype=torch.bfloat16)
            zeros = torch.zeros(rows, dtype=torch.int32, device=device)
            table, blocks = zeros.new_zeros(1, 2), zeros.new_zeros(rows, self._blocks)
            inputs = (q, q.new_zeros(rows, self._heads), cache, self.page_size, table, zeros)
            scores = fp4_index_scores(*inputs)
            fp4_index_scores(*inputs, blocks=blocks)
            block_maxima(scores, zeros)
            gather_blocks(scores, zeros, blocks, table, zeros, self.page_size, blocks.clone())

    def select_for(
        self,
        batch: V4Batch,
        layer: Any,
        keys: SeenKeys,
        project: Callable[[], Projected],
        out: torch.Tensor,
    ) -> None:
        """Fill `out`, which has just these rows. What `project` gives may have padding too."""
        batch.count("top-k", "exact")
        if keys.longest <= self._top_k:  # so any scores will do
            scores = torch.empty_like(out, dtype=torch.float32)
            return self._best_keys(keys, scores, keys.lengths, keys.requests, out)
        filters = keys.longest > self._blocks * BLOCK_KEYS  # otherwise every block is a candidate
        op = _AMONG if filters and layer.indexer.uses_candidates else _FULL
        if filters and layer.indexer.is_candidate_source:
            op, keys.candidates = _PUBLISHING, self._new_candidates(len(out), self._blocks)
        batch.count("scores", "candidates" if op is _AMONG else "fp4")
        cache, projected = self.pool.get_index_k_with_scale_buffer(layer.layer_id), project()
        for piece in keys.pieces(self._top_k, self._blocks * BLOCK_KEYS, op is _AMONG):
            q, weights, own_out = (rows_of(each, piece.rows) for each in (*projected, out))
            self._select_piece(batch, layer.layer_id, op, keys, piece, cache, q, weights, own_out)

    def _select_piece(
        self,
        batch: V4Batch,
        layer_id: int,
        op: Op,
        keys: SeenKeys,
        piece: Piece,
        cache: torch.Tensor,
        q: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        candidates = None
        if op is not _FULL:
            assert keys.candidates is not None, "an earlier layer has published them"
            candidates = Candidates(*(rows_of(each, piece.rows) for each in keys.candidates))
        among = candidates if op is _AMONG else None
        scores = q.new_empty(len(out), piece.width, dtype=torch.float32)
        for run in piece.runs:
            fp4_index_scores(
                rows_of(q, run.rows),
                rows_of(weights, run.rows),
                cache,
                self.page_size,
                run.page_table,
                run.lengths,
                blocks=rows_of(among.blocks, run.rows) if among else None,
                out=rows_of(scores, run.rows),
            )
        if among:
            self._best_candidates(scores, piece, among, out)
        elif candidates or costs.topk_by_blocks_wins(*scores.shape):
            # One block more than top-k, since the newest is kept whatever its scores.
            best = candidates or self._new_candidates(len(out), self._top_k + 1)
            self._best_candidates(self._best_blocks(keys, scores, piece, best), piece, best, out)
        else:
            self._best_keys(keys, scores, piece.lengths, piece.requests, out)

        in_batch, first = keys.in_batch, piece.rows.start  # a graph's check must not keep `keys`
        self.model.selection_checks.call(
            op,
            batch.place,
            layer_id,
            (cache, self.page_size, keys.page_table),
            (q, weights, piece.lengths, piece.requests, scores, out, *(candidates or ())[:1]),
            lambda row: in_batch(first + row),
        )

    def _new_candidates(self, rows: int, blocks: int) -> Candidates:
        first = torch.empty(rows, blocks, dtype=torch.int32, device=self.model.device)
        return Candidates(first, torch.empty_like(first))

    def _best_keys(
        self,
        keys: SeenKeys,
        scores: torch.Tensor,
        lengths: torch.Tensor,
        requests: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        select_topk(
            scores,
            lengths,
            self._top_k,
            page_table=keys.page_table,
            page_size=self.page_size,
            table_rows=requests,
            usual_length=scores.shape[1],
            out=out,
        )

    def _best_blocks(
        self, keys: SeenKeys, scores: torch.Tensor, piece: Piece, best: Candidates
    ) -> torch.Tensor:
        """Fill `best`, and return the scores of its keys."""
        maxima, counts = block_maxima(scores, piece.lengths)
        blocks, places = best
        select_topk(maxima, counts, blocks.shape[1], usual_length=maxima.shape[1], out=blocks)
        return gather_blocks(
            scores, piece.lengths, blocks, keys.page_table, piece.requests, self.page_size, places
        )

    def _best_candidates(
        self, scores: torch.Tensor, piece: Piece, candidates: Candidates, out: torch.Tensor
    ) -> None:
        """A short row has all its blocks, in order. A long one's unseen keys score -inf."""
        select_topk(
            scores,
            piece.lengths,
            self._top_k,
            page_table=candidates.places,
            page_size=BLOCK_KEYS,
            usual_length=scores.shape[1],
            out=out,
        )

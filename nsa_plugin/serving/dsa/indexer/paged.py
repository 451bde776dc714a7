"""DeepSeek's indexer on a prefill of few rows. `selection/paged.py` says how they are scored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nsa_plugin.serving.dsa.indexer import projections
from nsa_plugin.serving.dsa.indexer.topk import PREFILL_SELECTION, TopkPrefill
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, METADATA
from nsa_plugin.serving.selection.paged import PagedScores, PagedScoring
from nsa_plugin.serving.stock.seam import calls, fields

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.indexer.routed import RoutedMetadata

_OTHER_STEPS = ("num_init_tokens", "num_local_tokens", "linear_gate", "sampled_prefill_topk")
"""With any of these set, stock does more in prefill than score and select."""


class FewRows(NamedTuple):
    scores: PagedScores | None
    """Without it, stock's scorer is faster for this batch."""
    starts: torch.Tensor | None = None
    """Top-k takes the column where each row's scores begin, which is now 0."""


class PagedIndexer(PagedScoring[DsaModel]):
    needs = (TopkPrefill,)
    seams = (
        PREFILL_SELECTION,
        *fields(INDEXER, "n_heads", "The scores' cost follows it."),
        *fields(
            METADATA,
            "dsa_seqlens_expanded, token_to_batch_idx, real_page_table",
            "They say which pages of index keys a row sees.",
        ),
        calls(
            "sglang.srt.mem_cache.memory_pool.DSATokenToKVPool.get_index_k_with_scale_buffer",
            "layer_id",
            "It gives the pages of index keys.",
        ),
    )

    @property
    def heads(self) -> int:
        return self.model.indexers[0].n_heads

    def obstacle(self) -> str | None:
        if not self.model.indexers:
            return "the model has no indexer of DeepSeek's"
        first = self.model.indexers[0]
        if step := next((name for name in _OTHER_STEPS if getattr(first, name, None)), None):
            return f"the indexer has {step}"
        return projections.key_store_obstacle(self.model) or super().obstacle()

    def install(self) -> None:
        topk = self.model.get(TopkPrefill)
        assert topk is not None, "we need it"
        topk.select_if_few = self._select_if_few

    def _select_if_few(
        self,
        queries: torch.Tensor,
        weights: torch.Tensor,
        metadata: RoutedMetadata,
        out: torch.Tensor,
    ) -> bool:
        """Fill the real rows of `out`, or return False. Other ranks' rows are left to stock's."""
        batch = metadata.batch
        if batch.split and metadata.attn_metadata is not batch.split.own:
            return False
        if batch.few_rows is None:
            batch.few_rows = self._plan_for(metadata)
        score, starts = batch.few_rows
        if score is None or starts is None:
            return False
        if len(starts) < len(out):  # stock's break cuts the padding of only some of these
            queries, weights, out = (each[: len(starts)] for each in (queries, weights, out))
        cache = self.model.backend.token_to_kv_pool.get_index_k_with_scale_buffer(metadata.layer_id)
        scores = score(queries, weights.squeeze(-1), cache)
        picked = metadata.topk_transform(scores, self.model.top_k, ks=starts)
        if not metadata.exact_topk:  # ours writes there itself
            out.copy_(picked)
        return True

    def _plan_for(self, metadata: RoutedMetadata) -> FewRows:
        tables: Any = metadata.attn_metadata
        places, lengths = metadata.batch_rows, tables.dsa_seqlens_expanded
        if places is None:
            places = torch.arange(metadata.batch.rows, device="cpu")
        if len(places) != len(lengths):  # a data-parallel rank's batch may only pose as a prefill
            return FewRows(None)
        scores = self.plan(
            metadata.batch, places, lengths, tables.token_to_batch_idx, tables.real_page_table
        )
        return FewRows(scores, torch.zeros_like(lengths) if scores else None)

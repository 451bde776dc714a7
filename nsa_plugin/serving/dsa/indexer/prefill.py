"""The indexer's selection in prefill: whose top-k makes it, and for which rows on this rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention.gathered import ROUTING
from nsa_plugin.serving.dsa.indexer.split import ROW_FIELDS, select_on_share
from nsa_plugin.serving.dsa.indexer.topk import SELECTING, RoutedMetadata, Topk
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, METADATA
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, reads, wraps

PREFILL_SELECTION = wraps(
    f"{INDEXER}._get_topk_ragged",
    "enable_dual_stream?, forward_batch, layer_id, q_fp8, weights, metadata, topk_result, x?",
    "Top-k writes straight into its result, and a rank can be given a share of the rows.",
    mirrored=True,
)
_BUDGET = calls(
    f"{INDEXER}._get_mqa_logits_budget_bytes",
    "device_index",
    "It keeps its first answer outside a graph, which graphs then use too.",
)


class TopkPrefill(Topk):
    name, part = "exact top-k in prefill", "indexer"
    seams = (*SELECTING, PREFILL_SELECTION, ROUTING)

    def obstacle(self) -> str | None:
        if any(getattr(each, "tp_split_min_rows", None) for each in self.model.indexers):
            return "stock splits this model's rows itself"
        return super().obstacle()

    def install(self) -> None:
        changes.wrap(PREFILL_SELECTION, _select)

    def serves(self, backend: Any, batch: costs.Prefill) -> bool:
        is_long = max(batch.total, default=0) > costs.MAX_TOPK_ROW
        return not (is_long and self._leaves_long_rows(backend))

    def reports(self) -> list[Report]:
        longer = f"top-k in prefill past {costs.MAX_TOPK_ROW:,} tokens"
        leaves = self._leaves_long_rows(self.model.backend)
        return [Report.running(self.name), *[Report.left(longer, "stock's is faster")] * leaves]

    def _leaves_long_rows(self, backend: Any) -> bool:
        """Stock's breaks ties by chance, so neither a rerun nor the verifier could repeat it."""
        if self.model.deterministic or self.model.watcher or self.model.top_k > 2048:
            return False
        has_kernel = "packed_extend_topk" in RoutedMetadata.__dataclass_fields__
        return (
            has_kernel and backend.use_fused_topk and backend.dsa_topk_backend.should_use_topk_v2()
        )


class SplitIndexer(FastFeature[DsaModel]):
    name, part = "indexer rows split across ranks", "split"
    seams = tuple(
        reads(f"{METADATA}.{field}", "It is cut to a rank's rows.")
        for field in ("indexer_k_start_end", *ROW_FIELDS)
    )

    def applies(self) -> bool:
        return self.model.group is not None

    def obstacle(self) -> str | None:
        if not self.fast.get(TopkPrefill):
            return "top-k in prefill is stock's"
        if self.model.flags.enable_two_batch_overlap:
            return "two-batch overlap"
        return None if self.model.indexers else "the model has no indexer of DeepSeek's"

    def serves(self, batch: costs.Prefill) -> bool:
        heads, ranks = self.model.indexers[0].n_heads, self.model.ranks()
        return batch.needs_scores and costs.splitting_scores_wins(batch, heads, ranks)


class ScoreBudget(FastFeature[DsaModel]):
    """Stock slices a prefill's scores to fit free memory, but in a graph it does not look at that.

    Its own graphs are too small for this to matter. Those that the fast path adds are not.
    """

    name, part, seams = "scores in prefill graphs sized by free memory", "prefill", (_BUDGET,)

    def after_capture(self) -> None:
        for indexer in self.model.indexers[:1]:  # they share the answer
            _BUDGET.get()(indexer, self.model.device.index)


def _select(
    stock_select: Callable[..., torch.Tensor], indexer: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    call = dict(zip(PREFILL_SELECTION.parameter_names, args, strict=False)) | kwargs
    metadata, queries, result = call["metadata"], call["q_fp8"], call.get("topk_result")
    if not isinstance(metadata, RoutedMetadata):
        return stock_select(indexer, **call)

    def select(
        queries: torch.Tensor, weights: torch.Tensor, own: RoutedMetadata, out: torch.Tensor
    ) -> object:
        own = own.changed(result=out)
        changed = {"q_fp8": queries, "weights": weights, "metadata": own, "topk_result": out}
        return stock_select(indexer, **call | changed)

    if result is None:
        lengths = metadata.get_seqlens_expanded()
        result = lengths.new_empty(len(queries), indexer.index_topk)
        result[len(lengths) :].fill_(-1)
    if metadata.selecting.route.split_indexer:
        select_on_share(select, queries, call["weights"], metadata, result)
    else:
        select(queries, call["weights"], metadata, result)
    return result


def call_selection(
    indexer: Any,
    batch: object,
    layer_id: int,
    queries: torch.Tensor,
    weights: torch.Tensor,
    metadata: object,
    result: torch.Tensor,
) -> None:
    """Call the indexer's scores and top-k, in the way that this release takes."""
    has_flag = "enable_dual_stream" in PREFILL_SELECTION.parameter_names
    indexer._get_topk_ragged(
        **{"enable_dual_stream": False} if has_flag else {},
        forward_batch=batch,
        layer_id=layer_id,
        q_fp8=queries,
        weights=weights,
        metadata=metadata,
        topk_result=result,
    )

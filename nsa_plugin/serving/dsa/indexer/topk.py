"""From the indexer's scores to its selection: our exact top-k, or stock's where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.kernels.select import topk as kernel
from nsa_plugin.serving.dsa import costs, stock
from nsa_plugin.serving.dsa.attention.gathered import ROUTING
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.launch import variable_on
from nsa_plugin.serving.selection.topk import STOCK_IS_FASTER, ExactTopk, PrefillTopk
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import fields, overrides, wraps

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.indexer.routed import RoutedMetadata

INDEXER_METADATA = overrides(
    f"{stock.BACKEND}.get_indexer_metadata",
    "layer_id, forward_batch",
    "What the indexer learns of a batch carries its route.",
)
TRANSFORM = overrides(
    f"{stock.MODULE}.DSAIndexerMetadata.topk_transform",
    "logits, topk, ks, cu_seqlens_q, ke_offset, batch_idx_list, topk_indices_offset_override",
    "It is our top-k.",
    mirrored=True,
)
SELECTING = (INDEXER_METADATA, TRANSFORM, stock.TOPK_FORMS, stock.INDEXER_CLASS)
PREFILL_SELECTION = wraps(
    f"{stock.INDEXER}._get_topk_ragged",
    "enable_dual_stream?, forward_batch, layer_id, q_fp8, weights, metadata, topk_result, x?",
    "Top-k writes straight into its result, and a rank can be given a share of the rows.",
    mirrored=True,
)
_BF16_SCORES = variable_on("SGLANG_DSA_INDEXER_BF16_LOGITS", "the scores are bf16")
Select = Callable[[torch.Tensor, torch.Tensor, "RoutedMetadata", torch.Tensor], None]
"""The scores and top-k in prefill. It takes queries, weights, metadata and the result."""


def routed(metadata: Any, batch: DsaBatch, layer_id: int, topk: ExactTopk | None) -> RoutedMetadata:
    """Return stock's metadata for one layer's indexer, with `topk` in the place of stock's."""
    return _routed_class()(**vars(metadata), batch=batch, layer_id=layer_id, exact_topk=topk)


def is_routed(metadata: object) -> bool:
    return isinstance(metadata, _routed_class())


@cache
def _routed_class() -> type[RoutedMetadata]:
    """It extends a class of stock's, so it is imported only once that seam has been checked."""
    from nsa_plugin.serving.dsa.indexer.routed import RoutedMetadata

    return RoutedMetadata


def _too_wide(model: DsaModel) -> str | None:
    is_wide = model.top_k > kernel.MAX_K
    return f"index_topk is {model.top_k}, above {kernel.MAX_K}" if is_wide else None


class TopkDecode(ExactTopk[DsaModel]):
    name, seams, conflicts = "exact top-k in decode", SELECTING, (_BF16_SCORES,)

    def obstacle(self) -> str | None:
        return _too_wide(self.model)

    def serves(self, rows: int) -> bool:
        return rows <= costs.MAX_TOPK_DECODE_ROWS or self.model.deterministic

    def reports(self) -> list[Report]:
        reports = super().reports()
        if not self.model.deterministic:
            larger = f"top-k in decode above {costs.MAX_TOPK_DECODE_ROWS} rows"
            reports.append(Report.left(larger, STOCK_IS_FASTER))
        return reports


class TopkPrefill(PrefillTopk[DsaModel]):
    seams = (
        *SELECTING,
        PREFILL_SELECTION,
        *ROUTING,
        *fields(stock.BACKEND, "dsa_topk_backend", "It says which top-k stock has for long rows."),
    )
    conflicts = (_BF16_SCORES,)
    max_tokens = costs.MAX_TOPK_ROW
    select_on_share: Callable[..., None] | None = None
    """The feature that splits rows puts itself here."""
    select_if_few: Callable[..., bool] | None = None
    """So does the one that scores few rows in their pages."""

    def obstacle(self) -> str | None:
        if any(getattr(each, "tp_split_min_rows", None) for each in self.model.indexers):
            return "stock splits this model's rows itself"
        return _too_wide(self.model)

    def stock_has_long_row_kernel(self, backend: Any) -> bool:
        has_kernel = "packed_extend_topk" in TRANSFORM.owner.__dataclass_fields__
        is_usable = has_kernel and self.model.top_k <= 2048 and backend.use_fused_topk
        return is_usable and backend.dsa_topk_backend.should_use_topk_v2()

    def install(self) -> None:
        for indexer in self.model.indexers:
            changes.wrap_on(indexer, PREFILL_SELECTION, self._select)

    def _select(self, stock_select: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(PREFILL_SELECTION.parameter_names, args, strict=False)) | kwargs
        metadata, queries, result = call["metadata"], call["q_fp8"], call.get("topk_result")
        if not is_routed(metadata):
            return stock_select(**call)

        def select(
            queries: torch.Tensor, weights: torch.Tensor, own: RoutedMetadata, out: torch.Tensor
        ) -> None:
            own = replace(own, result=out)
            if self.select_if_few and self.select_if_few(queries, weights, own, out):
                return
            changed = {"q_fp8": queries, "weights": weights, "metadata": own, "topk_result": out}
            stock_select(**call | changed)

        if result is None:
            lengths = metadata.get_seqlens_expanded()
            result = lengths.new_empty(len(queries), self.model.top_k)
            if len(lengths) < len(queries):
                result[len(lengths) :].fill_(-1)
        if metadata.batch.split and self.select_on_share:
            self.select_on_share(select, queries, call["weights"], metadata, result)
        else:
            select(queries, call["weights"], metadata, result)
        return result

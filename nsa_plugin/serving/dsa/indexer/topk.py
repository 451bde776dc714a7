"""From the indexer's scores to its selection: our exact top-k, or stock's where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.layers.attention.dsa_backend import DSAIndexerMetadata

from nsa_plugin.kernels.select import topk as kernel
from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND, MODULE
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.route import Route
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.seam import overrides
from nsa_plugin.serving.verifier.spot_checks import SpotChecks
from nsa_plugin.verify.attention import compare_topk
from nsa_plugin.verify.report import Place

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginAttentionBackend

SELECTING = (
    overrides(
        f"{BACKEND}.get_indexer_metadata",
        "layer_id, forward_batch",
        "What the indexer learns of a batch carries its route.",
    ),
    overrides(
        f"{MODULE}.DSAIndexerMetadata.topk_transform",
        "logits, topk, ks, cu_seqlens_q, ke_offset, batch_idx_list, topk_indices_offset_override",
        "It is our top-k.",
        mirrored=True,
    ),
)
Select = Callable[[torch.Tensor, torch.Tensor, "RoutedMetadata", torch.Tensor], object]
"""Stock's scores and top-k in prefill. It takes queries, weights, metadata and the result."""


class Topk(FastFeature[DsaModel]):
    def obstacle(self) -> str | None:
        if self.model.top_k > kernel.MAX_K:
            return f"index_topk is {self.model.top_k}, above {kernel.MAX_K}"
        return "the scores are bf16" if flags.is_on("SGLANG_DSA_INDEXER_BF16_LOGITS") else None

    def warm_up(self) -> None:
        for threads in kernel.THREADS:
            kernel.load(threads, self.model.device)


class TopkDecode(Topk):
    name, part, seams = "exact top-k in decode", "indexer", SELECTING

    def serves(self, rows: int) -> bool:
        return rows <= costs.MAX_TOPK_DECODE_ROWS or self.model.deterministic

    def reports(self) -> list[Report]:
        larger = f"top-k in decode above {costs.MAX_TOPK_DECODE_ROWS} rows"
        left = [] if self.model.deterministic else [Report.left(larger, "stock's is faster")]
        return [Report.running(self.name), *left]


class Selecting(NamedTuple):
    backend: PluginAttentionBackend
    route: Route
    layer_id: int
    place: Place
    checks: SpotChecks | None


@dataclass(frozen=True, kw_only=True)
class RoutedMetadata(DSAIndexerMetadata):
    """What one layer's indexer knows of its batch, with the route behind `topk_transform`."""

    selecting: Selecting
    result: torch.Tensor | None = None
    """In prefill: where stock would copy the selection."""
    batch_rows: torch.Tensor | None = None
    """If the metadata describes only some of the batch's rows: which ones."""

    def changed(self, **fields: Any) -> RoutedMetadata:
        return replace(self, **fields)

    def topk_transform(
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
        backend, route, layer_id, place, checks = self.selecting
        backend.launched("top-k", "exact" if route.exact_topk else "stock")
        if not route.exact_topk:
            return super().topk_transform(
                logits,
                topk,
                ks,
                cu_seqlens_q,
                ke_offset,
                batch_idx_list,
                topk_indices_offset_override,
            )
        batch, lengths = self.attn_metadata, self.get_seqlens_expanded()
        first = 0 if ke_offset is None else ke_offset.storage_offset() - lengths.storage_offset()
        rows = slice(first, first + len(logits))
        by_row = {"scores": logits, "lengths": lengths[rows]}
        if ks is not None:
            by_row["starts"] = ks
        shared = {}
        if self.force_unfused_topk:
            pass  # the result is positions
        elif self.topk_transform_method is TopkTransformMethod.RAGGED:
            by_row["offsets"] = batch.topk_indices_offset[rows]
        elif batch.token_to_batch_idx is None:
            by_row["page_table"] = batch.real_page_table[rows]
        else:
            by_row["table_rows"] = batch.token_to_batch_idx[rows]
            shared["page_table"] = batch.real_page_table

        arguments: dict[str, Any] = by_row | shared
        picked = select_topk(
            **arguments,
            k=topk,
            page_size=batch.page_size,
            usual_length=None if ks is None else batch.max_seq_len_k,
            out=None if self.result is None else self.result[rows],
        )
        if checks and checks.covers(layer_id, len(picked)):
            name = f"layer {layer_id} top-k"
            compare = partial(compare_topk, place, name, batch.page_size, list(by_row), **shared)
            inputs, in_batch = (picked, *by_row.values()), partial(self._row_in_batch, first)
            checks.add("top-k", place, layer_id, compare, *inputs, in_batch=in_batch)
        return picked

    def _row_in_batch(self, first: int, row: int) -> int:
        return first + row if self.batch_rows is None else int(self.batch_rows[first + row])

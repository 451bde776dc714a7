"""The indexer's selection: made by our top-k, and kept for the masked kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.layers.attention.dsa_backend import DSAIndexerMetadata

from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.dsa.protocols import StockMetadata
from nsa_plugin.serving.verifier.spot_checks import SpotChecks
from nsa_plugin.verify.attention import compare_topk
from nsa_plugin.verify.report import Place

_KEPT = "nsa_plugin_selection"


def keep_selection(select: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Wraps the indexer's prefill top-k, whose result the multi-head form drops.

    It stays on the batch's metadata, so layers that share an index find the last one.
    """
    selection = select(*args, **kwargs)
    (metadata,) = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, DSAIndexerMetadata))
    if metadata.topk_transform_method is TopkTransformMethod.RAGGED:
        vars(metadata.attn_metadata)[_KEPT] = selection
    return selection


def select_in_place(
    select: Callable[..., torch.Tensor],
    indexer: Any,
    dual_stream: bool,
    batch: object,
    layer_id: int,
    queries: torch.Tensor,
    weights: torch.Tensor,
    metadata: object,
    topk_result: torch.Tensor | None = None,
) -> torch.Tensor:
    """Wraps the indexer's prefill top-k, which would fill its result and then copy ours into it."""
    if isinstance(metadata, ExactTopk):
        lengths = metadata.get_seqlens_expanded()
        if topk_result is None and len(lengths) == len(queries):
            topk_result = lengths.new_empty(len(queries), indexer.index_topk)
        object.__setattr__(metadata, "_result", topk_result)
    return select(indexer, dual_stream, batch, layer_id, queries, weights, metadata, topk_result)


def kept_selection(metadata: StockMetadata) -> torch.Tensor:
    return vars(metadata)[_KEPT]


class ExactTopk(DSAIndexerMetadata):
    """What one layer's indexer knows of its batch, with our kernel behind `topk_transform`."""

    _layer_id: int
    _place: Place
    _checks: SpotChecks | None
    _result: torch.Tensor | None = None

    @classmethod
    def adopt(cls, stock: object, layer_id: int, place: Place, checks: SpotChecks | None) -> None:
        object.__setattr__(stock, "__class__", cls)  # the dataclass is frozen
        vars(stock).update(_layer_id=layer_id, _place=place, _checks=checks)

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
        """The last three describe a slice of the batch's rows. `ke_offset` holds lengths."""
        batch = self.attn_metadata
        by_row = {"scores": logits, "starts": ks}
        by_row["lengths"] = _either(ke_offset, self.get_seqlens_expanded())
        shared_table = None
        if self.force_unfused_topk:
            pass
        elif self.topk_transform_method is TopkTransformMethod.RAGGED:
            by_row["offsets"] = _either(topk_indices_offset_override, batch.topk_indices_offset)
        elif batch.token_to_batch_idx is None:
            by_row["page_table"] = batch.real_page_table
        else:
            by_row["table_rows"] = _either(batch_idx_list, batch.token_to_batch_idx)
            shared_table = batch.real_page_table
        rows: dict = {name: t[: len(logits)] for name, t in by_row.items() if t is not None}
        whole: dict = {} if shared_table is None else {"page_table": shared_table}
        usual = None if ks is None else batch.max_seq_len_k
        out = None if self._result is None or ke_offset is not None else self._result[: len(logits)]
        picked = select_topk(
            **rows, **whole, k=topk, page_size=batch.page_size, usual_length=usual, out=out
        )

        if self._checks and self._checks.covers(self._layer_id, len(picked)):
            name, names = f"layer {self._layer_id} top-k", list(rows)
            check = partial(compare_topk, self._place, name, batch.page_size, names, **whole)
            self._checks.add("top-k", self._place, self._layer_id, check, picked, *rows.values())
        return picked


def _either(override: torch.Tensor | None, usual: torch.Tensor) -> torch.Tensor:
    return usual if override is None else override

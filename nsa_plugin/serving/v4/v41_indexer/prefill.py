"""V4.1's selection in prefill. Under bounded replay, the later layers have only a batch's tail."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.kernels.metadata.v4_buffers import LOW_RATIOS, PAGE_SIZE
from nsa_plugin.serving.launch import DATA_PARALLEL_ATTENTION
from nsa_plugin.serving.ranks.shares import Rows, to_device
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import reads, wraps
from nsa_plugin.serving.v4.attention import WindowPrefill
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.indexer.rows import place_rows, rows_of
from nsa_plugin.serving.v4.stock import MODULE, V41_FORM
from nsa_plugin.serving.v4.v41_indexer import stock
from nsa_plugin.serving.v4.v41_indexer.keys import SeenKeys
from nsa_plugin.serving.v4.v41_indexer.selection import Fp4Selection, Projected

if TYPE_CHECKING:
    from nsa_plugin.serving.v4.v41_indexer.split import Fp4Split

_KEY_SLOTS = wraps(
    f"{MODULE}.prefill_k_slots",
    "...",
    "We read V4.1's index keys by their pages, and need no list of every key's slot.",
    **V41_FORM,
)
Project = Callable[[Rows | None], Projected]
"""It takes some of the batch's rows, or None for all."""


class Fp4Prefill(Fp4Selection):
    """It needs our attention, since stock's needs positions as well as slots."""

    name, needs = "FP4 selection in prefill", (WindowPrefill,)
    conflicts = (*Fp4Selection.conflicts, DATA_PARALLEL_ATTENTION)
    seams = (
        *stock.SEAMS,
        _KEY_SLOTS,
        *(
            reads(f"{MODULE}.{field}", "It gives the rows under bounded replay.", **V41_FORM)
            for field in ("DSV4Metadata.late_layer_tail", "LateLayerTail.extend_seq_lens_cpu")
        ),
    )
    split: Fp4Split | None = None
    """The feature that splits rows puts itself here."""

    def install(self) -> None:
        """A page of tokens has its index keys in neighbouring pages, which these count."""
        count = partial(torch.arange, dtype=torch.int32, device=self.model.device)
        self._parts = {ratio: count(PAGE_SIZE // ratio // self.page_size) for ratio in LOW_RATIOS}

    def build_tables(
        self,
        build: Callable[..., Any],
        batch: V4Batch,
        forward_batch: ForwardBatch,
        options: dict[str, Any],
    ) -> Any:
        """Have stock `build` a prefill's metadata, without what only its own indexer needs."""
        with changes.replaced(_KEY_SLOTS, lambda **_: None):
            return build(forward_batch, **options)

    def index(
        self,
        batch: V4Batch,
        metadata: Any,
        layer: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
    ) -> None:
        project = partial(project_rows, layer, q_lora, positions, stock.weights(layer, x))
        self.select_projected(batch, metadata, layer, project)

    def select_projected(self, whole: V4Batch, metadata: Any, layer: Any, project: Project) -> None:
        """Fill the layer's table of selected slots."""
        tables, tail = metadata.core_attn_metadata, metadata.late_layer_tail
        batch = whole if tail is None else whole.tail or self._begin_tail(whole, tail, layer)
        batch.page_table, ratio = tables.page_table, layer.compress_ratio
        out = rows_of(tables.sparse_page_indices(ratio), slice(0, batch.rows))
        if batch.split and self.split:
            self.split.select_on_share(batch, layer, project, out)
        else:
            batch.keys = batch.keys or self.seen_by(batch, torch.arange(batch.rows, device="cpu"))
            self.select_for(batch, layer, batch.keys[ratio], partial(project, None), out)
        if self.split and batch is not whole:
            self.split.confirm(whole, layer.layer_id)

    def seen_by(self, batch: V4Batch, places: torch.Tensor) -> dict[int, SeenKeys]:
        """Describe some rows at each ratio, with one copy to the device. `places` ascend."""
        request, tokens, first_rows = place_rows(batch.new, batch.total, places)
        columns = [request, first_rows, *(tokens // ratio for ratio in LOW_RATIOS)]
        packed = to_device(torch.cat(columns).int(), self.model.device)
        requests, first_rows, *lengths = packed.split([len(column) for column in columns])
        pages = batch.page_table.index_select(0, first_rows)[:, :, None]
        row_counts = request.bincount(minlength=len(batch.new)).tolist()
        return {
            ratio: SeenKeys(
                own_lengths,
                requests,
                torch.add(parts, pages, alpha=parts.shape[0]).flatten(1),
                self.page_size,
                row_counts,
                [total // ratio for total in batch.total],
                lambda row: int(places[row]),
            )
            for (ratio, parts), own_lengths in zip(self._parts.items(), lengths, strict=True)
        }

    def _begin_tail(self, whole: V4Batch, tail: Any, layer: Any) -> V4Batch:
        batch = whole.begin_tail(tail.extend_seq_lens_cpu)
        if self.split:
            self.split.route_tail(whole, batch, layer.layer_id)
        return batch


def project_rows(
    layer: Any,
    q_lora: torch.Tensor,
    positions: torch.Tensor,
    weights: torch.Tensor,
    rows: Rows | None,
) -> Projected:
    if rows:
        q_lora, positions, weights = map(rows.of_tensor, (q_lora, positions, weights))
    return stock.queries(layer, q_lora, positions), weights

"""V4.1's selection in decode and in DSPARK's verify step. Only the device knows the lengths."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import fields
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.stock import MODULE, V41_FORM
from nsa_plugin.serving.v4.v41_indexer import stock
from nsa_plugin.serving.v4.v41_indexer.keys import SeenKeys
from nsa_plugin.serving.v4.v41_indexer.selection import Fp4Selection, Projected

KEYS: changes.Mark[dict[int, SeenKeys]] = changes.Mark("nsa_plugin_keys")
"""By ratio. Our replay metadata comes with them. On stock's, each pass's first layer puts them."""
_REASON = "Where the metadata is stock's, it has the pages of index keys."


def equal_requests(
    lengths: torch.Tensor, requests: torch.Tensor, page_table: torch.Tensor, page_size: int
) -> SeenKeys:
    """Describe requests with equally many rows, any of which may fill its row of the table."""
    count, pages = page_table.shape
    row_counts, key_counts = [len(lengths) // max(count, 1)] * count, [pages * page_size] * count
    return SeenKeys(lengths, requests, page_table, page_size, row_counts, key_counts)


class Fp4Decode(Fp4Selection):
    name = "FP4 selection in decode"
    seams = (
        *stock.SEAMS,
        *fields(
            f"{MODULE}.DSV4Metadata",
            "c1_indexer_metadata, c2_indexer_metadata",
            _REASON,
            **V41_FORM,
        ),
        *fields(
            f"{MODULE}.PagedIndexerMetadata", "page_table, rows_per_request", _REASON, **V41_FORM
        ),
    )

    def install(self) -> None:
        layers = reversed(self.model.indexed_layers)
        self._first_layers = {layer.compress_ratio: layer.layer_id for layer in layers}

    def index(
        self,
        batch: V4Batch,
        metadata: Any,
        layer: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
    ) -> None:
        def project() -> Projected:
            return stock.queries(layer, q_lora, positions), stock.weights(layer, x)

        ratio, rows, known = layer.compress_ratio, len(positions), KEYS.of(metadata) or {}
        tables, paged = metadata.core_attn_metadata, getattr(metadata, f"c{ratio}_indexer_metadata")
        if paged is not None and layer.layer_id == self._first_layers[ratio]:
            known[ratio] = self._from_stocks_tables(tables, paged, ratio, rows)
            KEYS.put(metadata, known)
        out = tables.sparse_page_indices(ratio)[:rows]
        self.select_for(batch, layer, known[ratio], project, out)

    def _from_stocks_tables(self, tables: Any, paged: Any, ratio: int, rows: int) -> SeenKeys:
        """In a ragged verify step, each row counts as a request."""
        lengths, width = tables.seq_lens_casual[:rows], paged.rows_per_request
        requests = torch.arange(rows, dtype=torch.int32, device=lengths.device) // width
        table = paged.page_table[:rows:width]
        return equal_requests((lengths // ratio).int(), requests, table, self.page_size)

"""Our exact top-k in the place of stock's in DeepSeek-V4's decode, for deterministic inference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from nsa_plugin.serving.launch import RETURNED_SELECTIONS, Launch, conflict
from nsa_plugin.serving.selection.topk import STOCK_IS_FASTER, ExactTopk
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, wraps
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND, INDEXER_MODULE

PAGE_SIZE = 64
INDEXING = overrides(
    f"{BACKEND}.forward_c4_indexer",
    "x, q_lora, c4_indexer, forward_batch, alt_streams, enable_multi_stream, q_lora_ready, "
    "skip_compressor, q_lora_quant?",
    "We score and select in prefill, and in decode we learn the layer that selects.",
    mirrored=True,
)
OTHER_TOPK = (
    conflict(
        "--dsa-topk-backend names another",
        lambda launch: launch.flags.dsa_topk_backend != "sgl-kernel",
    ),
    RETURNED_SELECTIONS,
)
OTHER_INDEXERS = (
    conflict("the index keys are FP4", lambda launch: launch.flags.enable_deepseek_v4_fp4_indexer),
    *OTHER_TOPK,
)
_KERNELS = tuple(
    wraps(
        f"{INDEXER_MODULE}.topk_transform_paged{suffix}|topk_transform_512{suffix}",
        "scores, seq_lens, page_tables, out_page_indices, page_size, ...",
        "Deterministic inference has our top-k in its place.",
    )
    for suffix in ("", "_v2")
)


def without_indexer(model: V4Model) -> str | None:
    return None if model.indexers else "these layers have no indexer"


class TopkDecode(ExactTopk[V4Model]):
    name, seams = "exact top-k in decode", (INDEXING, *_KERNELS)
    conflicts = (
        conflict(STOCK_IS_FASTER, lambda launch: not launch.deterministic),
        *OTHER_INDEXERS,
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def obstacle(self) -> str | None:
        return without_indexer(self.model)

    @contextlib.contextmanager
    def in_place_of_stocks(self, batch: V4Batch, layer_id: int) -> Iterator[None]:
        def ours(
            scores: torch.Tensor,
            lengths: torch.Tensor,
            page_table: torch.Tensor,
            out: torch.Tensor,
            *unused: object,
        ) -> None:
            """Stock also passes the page size, its own plan, and no place for positions."""
            by_row = {"scores": scores, "lengths": lengths.view(-1), "page_table": page_table}
            self.select(batch, layer_id, by_row, {}, k=out.shape[1], page_size=PAGE_SIZE, out=out)

        with changes.replaced(_KERNELS[0], ours), changes.replaced(_KERNELS[1], ours):
            yield

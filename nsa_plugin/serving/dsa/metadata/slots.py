"""With unfused top-k, turn positions into slots through the page table, and not one of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.kernels.select.slots import gather_kv_slots
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, writes
from nsa_plugin.verify.slots import check_slots

_FUSED_TOPK = writes(
    f"{stock.BACKEND}.use_fused_topk",
    "It is set for a call whose positions we have turned into slots.",
)


class SlotGathering(Feature[DsaModel]):
    name, switch, needs = "slots gathered through the page table", None, (ReplayMetadata,)
    is_foreseeable = False
    seams = (
        _FUSED_TOPK,
        stock.TOPK_FORMS,
        overrides(
            f"{stock.BACKEND}._get_fused_topk_page_table",
            "topk_indices",
            "Those slots pass unchanged.",
        ),
    )

    def serves(self, backend: Any) -> bool:
        """Top-k may be fused in only some of a model's backends."""
        return not backend.use_fused_topk and backend.hisparse_coordinator is None

    def reports(self) -> list[Report]:
        return super().reports() if self.serves(self.model.backend) else []

    def attend(
        self,
        backend: Any,
        batch: DsaBatch,
        layer_id: int,
        forward: Callable[..., torch.Tensor],
        args: tuple,
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        """Call stock's `forward` with slots for its positions, and have it take them as fused."""
        positions = kwargs.get("topk_indices")
        forward_batch = args[4] if len(args) > 4 else kwargs["forward_batch"]
        form = backend.get_topk_transform_method(forward_batch.forward_mode)
        is_paged = form is stock.TOPK_FORMS.get().PAGED and not stock.PREFILL_CP()
        if positions is None or (batch.is_prefill and not is_paged):
            return forward(*args, **kwargs)

        metadata = backend.forward_metadata
        table, page_size = metadata.real_page_table, metadata.page_size
        owners = metadata.token_to_batch_idx if batch.is_prefill else None
        # Rows past the metadata's are padding for parallel ranks; stock adds them back as -1.
        positions = positions[: len(table if owners is None else owners)]
        slots = gather_kv_slots(table, positions, page_size, table_rows=owners)
        if not batch.is_prefill:
            kind, shared = batch.place.mode, (batch.place, layer_id, table, page_size)
            self.model.checks.in_graph(layer_id, kind, check_slots, shared, (positions, slots))
        with changes.written(backend, _FUSED_TOPK, True):
            return forward(*args, **kwargs | {"topk_indices": slots})

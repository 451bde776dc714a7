"""The base of our DSA backends. It counts each batch, and changes no result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

from nsa_plugin.serving.dsa.protocols import AttentionLayer, StockMetadata
from nsa_plugin.serving.route import WORK, Work
from nsa_plugin.serving.stock.batches import place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.verify.report import Place


class CountedBackend(DeepseekSparseAttnBackend):
    forward_metadata: StockMetadata
    stocks_parts: tuple[str, ...] = ("attention", "top-k")
    """The work that this class always leaves to stock."""

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        self.begin_work(self.forward_metadata, "stock", is_graph=False)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        if in_capture:
            self.begin_work(self.forward_metadata, "stock", is_graph=True)
        elif work := WORK.of(self.forward_metadata):
            work.replay.add()

    def begin_work(self, metadata: StockMetadata, built_by: str, is_graph: bool) -> Work:
        work = Work(is_graph)
        work.launched("metadata", built_by)
        for part in self.stocks_parts:
            work.launched(part, "stock")
        WORK.put(metadata, work)
        return work

    def launched(self, part: str, kernel: str) -> None:
        """Count a kernel for the current batch."""
        if work := WORK.of(self.forward_metadata):
            work.launched(part, kernel)

    def place_of(self, batch: ForwardBatch) -> Place:
        return place_of(batch, self.speculative_step_id if self.speculative_num_steps else None)

    def forward_decode(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._attend(super().forward_decode, *args, **kwargs)

    def forward_extend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._attend(super().forward_extend, *args, **kwargs)

    def _attend(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """Every call of attention passes here, in decode and in prefill."""
        return forward(*args, **kwargs)

    @staticmethod
    def layer_and_batch(args: tuple, kwargs: dict) -> tuple[AttentionLayer, ForwardBatch]:
        """Find them among the arguments of `forward_decode` or `forward_extend`."""
        return (args[3], args[4]) if len(args) > 4 else (kwargs["layer"], kwargs["forward_batch"])

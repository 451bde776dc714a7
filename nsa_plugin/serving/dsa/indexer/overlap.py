"""In decode graphs, a layer's indexer runs beside the preparation of its attention.

Stock runs them in turn, and at a few rows each kernel leaves most of the GPU idle. Here the indexer
starts as soon as its inputs exist, and only the attention kernel waits for it. No result changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph import (
    _is_in_piecewise_or_breakable_cuda_graph,
)
from sglang.srt.model_executor.forward_context import get_attn_backend

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, LAYER
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, FastFeature, Report
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.streams import Branch, now

_PREPARE = wraps(
    f"{LAYER}.forward_absorb_prepare",
    "positions, hidden_states, forward_batch, ...",
    "The indexer's keys can start as soon as the layer's input exists.",
    mirrored=True,
)
_NORM = wraps(
    "sglang.srt.layers.layernorm.RMSNorm.forward",
    "...",
    "The indexer's queries can start once the queries' latent is normalised.",
)
_SELECT = wraps(f"{INDEXER}.forward", "...", "In decode graphs it runs on a side stream.")
MAX_ROWS = 256
"""Streams share no memory, so the scores of this many rows are kept apart from the rest."""


@dataclass
class _Step:
    hidden_ready: torch.cuda.Event
    latent_ready: torch.cuda.Event | None = None
    branch: Branch | None = None
    inputs: object = None
    """Held, or this stream could reuse their memory while the indexer reads it."""


class Overlap(FastFeature[DsaModel]):
    """A backend that has it as its `overlap` must call `join` before it reads a selection."""

    name, part = "the indexer beside attention's queries", "indexer"
    seams = (_PREPARE, _NORM, _SELECT)
    _step: _Step | None = None
    _was_captured = False

    def obstacle(self) -> str | None:
        model = self.model
        if not self.fast.get(GatheredDecode):
            return "decode attention is stock's"
        if not model.backend.use_fused_topk:
            return "unfused top-k"
        if model.flags.enable_two_batch_overlap:
            return "two-batch overlap"
        if model.flags.enable_torch_compile:
            return "torch.compile"
        if flags.has_lora(model.flags):
            return "LoRA"
        if flags.is_on("SGLANG_DSA_TOPK_BROADCAST"):
            return "SGLANG_DSA_TOPK_BROADCAST would put a collective on a side stream"
        return None if model.indexers else "the model has no indexer of DeepSeek's"

    def install(self) -> None:
        for layer in self.model.selecting:
            changes.wrap_on(layer, _PREPARE, self._prepare)
            changes.wrap_on(layer.q_a_layernorm, _NORM, self._normalise)
            changes.wrap_on(layer.indexer, _SELECT, self._select)

    def reports(self) -> list[Report]:
        return [Report.unless(self.name, None if self._was_captured else NO_DECODE_GRAPHS)]

    def hidden_ready(self) -> torch.cuda.Event | None:
        """When the layer's input existed, if this step overlaps."""
        return self._step.hidden_ready if self._step else None

    def join(self) -> None:
        """Have this stream wait for the layer's selection."""
        step, self._step = self._step, None
        if step and step.branch:
            step.branch.join()

    def _prepare(
        self,
        prepare: Callable[..., object],
        positions: torch.Tensor,
        hidden: torch.Tensor,
        batch: ForwardBatch,
        *args: object,
        **kwargs: object,
    ) -> object:
        if (
            batch.forward_mode in MODES
            and len(positions) <= MAX_ROWS
            and is_capturing(positions)
            and not _is_in_piecewise_or_breakable_cuda_graph()
            and getattr(get_attn_backend(), "overlap", None) is self
        ):
            self._step, self._was_captured = _Step(now()), True
        return prepare(positions, hidden, batch, *args, **kwargs)

    def _normalise(self, norm: Callable[..., object], *args: object, **kwargs: object) -> object:
        latent = norm(*args, **kwargs)
        if self._step:
            self._step.latent_ready = now()
        return latent

    def _select(self, select: Callable[..., object], **inputs: Any) -> object:
        step = self._step
        if step is None:
            return select(**inputs)
        step.branch = Branch("indexer", inputs["q_lora"].device, step.latent_ready)
        step.inputs = inputs
        with step.branch.stream():
            return select(**inputs)

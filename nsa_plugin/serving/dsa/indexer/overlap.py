"""In decode graphs, a layer's indexer runs beside the preparation of its attention.

Stock runs them in turn, and at a few rows each kernel leaves most of the GPU idle. Here the indexer
starts as soon as its inputs exist, and only the attention kernel waits for it. No result changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import INDEXER, LAYER
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, Feature, Report
from nsa_plugin.serving.launch import LORA, TWO_BATCH_OVERLAP, conflict, variable_on
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.batches import is_prefill
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import fields, wraps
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


class Overlap(Feature[DsaModel]):
    """The model's backends must call `join` before they read a selection."""

    name, switch = "the indexer beside attention's queries", "indexer"
    seams = (
        _PREPARE,
        _NORM,
        _SELECT,
        context.IN_BREAKABLE_GRAPH,
        context.IN_PIECEWISE_GRAPH,
        *fields(LAYER, "q_a_layernorm, indexer", "They are the modules that we wrap."),
    )
    needs = (GatheredDecode,)
    conflicts = (
        TWO_BATCH_OVERLAP,
        LORA,
        conflict("torch.compile", lambda launch: launch.flags.enable_torch_compile),
        variable_on(
            "SGLANG_DSA_TOPK_BROADCAST",
            "SGLANG_DSA_TOPK_BROADCAST would put a collective on a side stream",
        ),
    )
    _step: _Step | None = None
    _was_captured = False

    def obstacle(self) -> str | None:
        if not self.model.indexers:
            return "the model has no indexer of DeepSeek's"
        return self.model.unfused_topk()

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
            not is_prefill(batch.forward_mode)
            and len(positions) <= MAX_ROWS
            and is_capturing(positions)
            and not context.in_prefill_graph()
            and self.model.serving_backend()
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

"""In decode graphs, a layer's indexer runs beside the preparation of its attention.

Stock runs them in turn, and at a few rows each kernel leaves most of the GPU idle. Here the indexer
starts as soon as its inputs exist, and only the attention kernel waits for it. No result changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph import (
    _is_in_piecewise_or_breakable_cuda_graph,
)
from sglang.srt.model_executor.forward_context import get_attn_backend

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.serving.dsa.buffers import MODES
from nsa_plugin.serving.protocols import ForwardBatch

MOST_ROWS = 256
"""Streams share no memory, so the scores of this many rows are kept apart from the rest."""


@functools.cache
def _side_stream(device: torch.device, name: str) -> torch.cuda.Stream:
    """Our own: in decode, the model's second stream is busy with attention's queries."""
    return torch.cuda.Stream(device)


class Branch:
    """Work on a side stream, which may begin at `start`. Without one it stays on this stream."""

    def __init__(self, name: str, device: torch.device, start: torch.cuda.Event | None) -> None:
        self._side = None
        if start is not None:
            self._side = _side_stream(device, name)
            self._side.wait_event(start)

    def stream(self) -> AbstractContextManager:
        return nullcontext() if self._side is None else torch.cuda.stream(self._side)

    def join(self) -> None:
        if self._side is not None:
            torch.cuda.current_stream().wait_stream(self._side)


def now() -> torch.cuda.Event:
    return torch.cuda.current_stream().record_event()


@dataclass
class _Step:
    hidden_ready: torch.cuda.Event
    latent_ready: torch.cuda.Event | None = None
    branch: Branch | None = None
    inputs: object = None
    """Held, or this stream could reuse their memory while the indexer reads it."""


class Overlap:
    """Serves one model. A backend that has it as its `overlap` must call `join`."""

    def __init__(self, layers: list[Any]) -> None:
        self._step: _Step | None = None
        for layer in layers:
            layer.forward_absorb_prepare = partial(self._prepare, layer.forward_absorb_prepare)
            layer.q_a_layernorm.register_forward_hook(self._note_latent)
            layer.indexer.forward = partial(self._select, layer.indexer.forward)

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
            and len(positions) <= MOST_ROWS
            and is_capturing(positions)
            and not _is_in_piecewise_or_breakable_cuda_graph()
            and getattr(get_attn_backend(), "overlap", None) is self
        ):
            self._step = _Step(now())
        return prepare(positions, hidden, batch, *args, **kwargs)

    def _note_latent(self, *_: object) -> None:
        if self._step:
            self._step.latent_ready = now()

    def _select(self, select: Callable[..., object], **inputs: Any) -> object:
        step = self._step
        if step is None:
            return select(**inputs)
        step.branch = Branch("indexer", inputs["q_lora"].device, step.latent_ready)
        step.inputs = inputs
        with step.branch.stream():
            return select(**inputs)

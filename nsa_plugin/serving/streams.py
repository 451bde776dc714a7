"""Side streams, for work that a captured graph can run beside other work."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext

import torch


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

"""How a Hopper card compares with the H200, on which the routes' costs were measured."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

_H200_PROCESSORS = 132
_H20_PROCESSOR_SLOWDOWN = 3
"""With its 78 multiprocessors, this puts an H20 at a fifth of an H200's matrix speed. That is an
estimate: we have run none."""


class Card(NamedTuple):
    name: str = "NVIDIA H200"
    processors: int = _H200_PROCESSORS

    @classmethod
    def of(cls, device: torch.device) -> Card:
        """Nothing is timed, so ranks with the same card come to the same routes."""
        if device.type != "cuda":
            return cls()
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.name, properties.multi_processor_count)

    @property
    def matrix_slowdown(self) -> float:
        each = _H20_PROCESSOR_SLOWDOWN if re.search(r"\bH20\b", self.name) else 1
        return each * _H200_PROCESSORS / self.processors

"""How a Hopper GPU compares with the H200, on which the routes' costs were measured."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

_H200_SMS = 132
_H20_SM_SLOWDOWN = 3
"""With its 78 SMs, this puts an H20 at a fifth of an H200's matrix speed. That is an
estimate: we have run none."""


class Gpu(NamedTuple):
    name: str = "NVIDIA H200"
    sms: int = _H200_SMS

    @classmethod
    def of(cls, device: torch.device) -> Gpu:
        """Nothing is timed, so every start of a server comes to the same routes."""
        if device.type != "cuda":
            return cls()
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.name, properties.multi_processor_count)

    @property
    def matrix_slowdown(self) -> float:
        each = _H20_SM_SLOWDOWN if re.search(r"\bH20\b", self.name) else 1
        return each * _H200_SMS / self.sms

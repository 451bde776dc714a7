"""One input for one op, with the judgement of its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nsa_plugin.check.arena import Arena


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    body: Callable[[Callable, Arena], None]
    """Calls the kernel on tensors from the arena, and raises if the result is wrong."""
    stock: bool = False
    """SGLang's own kernel takes this input too."""

    def run(self, kernel: Callable, device: torch.device | str) -> None:
        arena = Arena(device)
        self.body(kernel, arena)
        arena.check()

"""The kernels, one op a file. Without a GPU they run in Triton's interpreter.

Loops with run-time bounds are written with `while`: Triton 3.6's interpreter cannot evaluate
`range` over a run-time value under numpy 2.4 or newer.

A stride is annotated as `tl.tensor`, so that Triton widens it where needed: `int` means 32 bits.
"""

import os
import sys
from typing import Any

import torch

from nsa_plugin.kernels.registry import OPS

# Triton reads this once, when it is first imported.
if "triton" not in sys.modules and not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def __getattr__(name: str) -> Any:
    """Load an op on first use. `softmax` is left out, because a module here has that name."""
    if name not in OPS or name == "softmax":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return OPS[name].kernel()

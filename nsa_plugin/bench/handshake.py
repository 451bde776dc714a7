"""What bench and the launcher inside its servers tell each other."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TypedDict

FILLED = "nsa-plugin bench filled the weights"
GATE_VARIABLE = "NSA_BENCH_GATE"
"""It names a file that workers wait for, after their imports and before they use the GPU."""
PAD_VARIABLE = "NSA_BENCH_PAD_AS_ONE_OF"
"""It holds the count of ranks, as one of which DeepSeek-V4's attention pads its heads."""
PADDED = "nsa-plugin bench padded the heads to"
IMITATE_VARIABLE = "NSA_BENCH_WORK_AS_ONE_OF"
"""It holds the count of ranks, among which the plugin in a lone worker pretends to split rows."""
BATCHES_VARIABLE = "NSA_BENCH_BATCHES"
"""It names the file in which the first rank writes a `Batch` on each line."""

# A request's ID begins with one of these if the worker must treat its batches specially.
FILL = "bench-fill"
"""The scheduler allocates and caches the request's pages, but the model hardly runs."""
TIMED = "bench-timed"
"""Each batch is recorded."""
TRACED = "bench-traced"
"""Each batch is recorded, and has a marker kernel before and after it."""
MARKER_KERNEL = "spin_kernel"
"""This is the name, in a trace, of the kernel that `torch.cuda._sleep` launches."""


class Batch(TypedDict):
    """One batch that the scheduler ran."""

    request_id: str
    """This is the ID of its first request."""
    requests: int
    is_prefill: bool
    began_ms: float
    host_ms: float
    """This is how long the host spent in forward passes, those of a prefill's draft included."""
    in_graph: bool
    """Whether the model's forward pass replayed a CUDA graph."""


def wait_for_gate(gate: Path) -> None:
    while not gate.exists():
        time.sleep(0.05)

"""What bench and the launcher inside its servers tell each other."""

from __future__ import annotations

import time
from pathlib import Path

FILLED = "nsa-plugin bench filled the weights"
GATE_VARIABLE = "NSA_BENCH_GATE"
"""It names a file that workers wait for, after their imports and before they use the GPU."""
PAD_VARIABLE = "NSA_BENCH_PAD_AS_ONE_OF"
"""It holds the count of ranks, as one of which DeepSeek-V4's attention pads its heads."""
PADDED = "nsa-plugin bench padded the heads to"
FP4_VARIABLE = "SGLANG_DSV4_FP4_EXPERTS"
"""Where it is empty the launcher removes it, so that SGLang asks the checkpoint."""


def wait_for_gate(gate: Path) -> None:
    while not gate.exists():
        time.sleep(0.05)

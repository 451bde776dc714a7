"""What bench and the launcher inside its servers tell each other."""

from __future__ import annotations

import time
from pathlib import Path

FILLED = "nsa-plugin bench filled the weights"
GATE_VARIABLE = "NSA_BENCH_GATE"
"""It names a file that workers wait for, after their imports and before they use the GPU."""


def wait_for_gate(gate: Path) -> None:
    while not gate.exists():
        time.sleep(0.05)

"""The published gains, and which of them is nearest to a launch line.

`python -m benchmarks.published_gains` writes gains.json from the manual's result files.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FILE = Path(__file__).with_name("gains.json")


@dataclass(frozen=True)
class Setup:
    """What a gain depends on most."""

    model_type: str
    hidden_size: int
    """It tells apart the models of one type."""
    tp: int
    has_prefill_graphs: bool
    asks_for_fp8_kv: bool


@dataclass(frozen=True)
class Gain:
    """Each figure is SGLang's time over the plugin's."""

    work: str
    load: str
    wall: float
    with_links: float | None
    """With published times added for the communication between GPUs."""
    gpu: float | None


@dataclass(frozen=True)
class Measured:
    label: str
    setup: Setup
    is_full_depth: bool
    gpu: str
    sglang: str
    active: list[str]
    """The features that ran in it."""
    gains: list[Gain]

    def differences(self, setup: Setup) -> list[str]:
        """Say how this deployment differs from one of the same type of model."""
        own = self.setup
        graphs, fp8 = own.has_prefill_graphs, own.asks_for_fp8_kv
        found = {
            "a model of another size": own.hidden_size != setup.hidden_size,
            f"--tp {own.tp}": own.tp != setup.tp,
            f"{'' if graphs else 'no '}prefill graphs": graphs != setup.has_prefill_graphs,
            f"{'an FP8' if fp8 else 'the default'} KV cache": fp8 != setup.asks_for_fp8_kv,
            "only some of the layers": not self.is_full_depth,
        }
        return [difference for difference, holds in found.items() if holds]

    def distance(self, setup: Setup) -> tuple[float, ...]:
        own = self.setup
        return (
            abs(own.hidden_size - setup.hidden_size),
            max(own.tp / setup.tp, setup.tp / own.tp),
            own.has_prefill_graphs != setup.has_prefill_graphs,
            own.asks_for_fp8_kv != setup.asks_for_fp8_kv,
            not self.is_full_depth,
        )


def published() -> list[Measured]:
    return [
        Measured(
            **each | {"setup": Setup(**each["setup"]), "gains": [Gain(**g) for g in each["gains"]]}
        )
        for each in json.loads(FILE.read_bytes())
    ]


def nearest(setup: Setup, candidates: Iterable[Measured]) -> Measured | None:
    """A model of another type is never near."""
    alike = (each for each in candidates if each.setup.model_type == setup.model_type)
    return min(alike, key=lambda each: each.distance(setup), default=None)

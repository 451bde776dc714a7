"""The GPUs that `explain` can assume."""

from __future__ import annotations

import re
from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    gigabytes: int
    """As the card is sold. SGLang chooses some defaults by it, in coarse steps."""


CARDS = {
    "H200": Card((9, 0), 141),
    "H100": Card((9, 0), 80),
    "H800": Card((9, 0), 80),
    "H20": Card((9, 0), 96),
    "B200": Card((10, 0), 180),
    "A100": Card((8, 0), 80),
}
DEFAULT_CARD = "H200"


def card_in(typed: str) -> str:
    """Return the card that a name such as "NVIDIA H100 80GB HBM3" holds, or else `typed`."""
    return next((word for word in re.split(r"[\W_]+", typed.upper()) if word in CARDS), typed)

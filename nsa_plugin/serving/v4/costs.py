"""Which of our kernels is faster for DeepSeek-V4, from `python -m benchmarks window`."""

from __future__ import annotations

MOST_HEADS = 16
"""Stock pads a rank's heads to 64. More than these have not been timed."""
FEWEST_BANDED_ROWS = 512
"""Fewer rows make too few bands to fill the GPU, where the gathering kernel splits each row."""
_MOST_CANDIDATES = {8: 8, 16: 12}
"""By heads: a row may choose among this many tokens for each that it selects. With more, its
neighbours select other tokens, and a band would read as many as its rows do singly."""


def bands_win(rows: int, heads: int, candidates: int, selected: int) -> bool:
    """A row of the batch selects up to `selected` compressed tokens among up to `candidates`."""
    most = _MOST_CANDIDATES[8 if heads <= 8 else 16]
    return rows >= FEWEST_BANDED_ROWS and candidates <= most * selected

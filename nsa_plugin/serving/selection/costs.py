"""Which of DeepGEMM's two scorers is faster for some rows of a prefill."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.gpu import Gpu

SCORED_HEADS = (32, 64)
MAX_GROUPS = 128
"""A group is the one or two rows that are scored together. More than these fill the GPU anyway."""
MAX_SCORE_BYTES = 2**28
_WHOLE_ROW_KEY_NS = 4.0
"""What the prefill scorer takes for each key of its longest row, while it has SMs to spare."""
_SCORE_NS = {(32, 1): 0.0148, (32, 2): 0.0097, (64, 1): 0.0185, (64, 2): 0.0148}
"""What the decode scorer takes for one score on an H200, by heads and by the rows in a group."""


def group_size(requests: Sequence[int], keys: Sequence[int], heads: int, gpu: Gpu) -> int:
    """Return how many rows the decode scorer should take together, or 0 if it would be slower.

    `requests` has each row's request, and `keys` each request's keys.
    """
    size = 2 if requests[::2] == requests[1::2] else 1
    seen = [keys[request] for request in requests]
    longest = max(seen, default=0)
    fits = len(seen) <= size * MAX_GROUPS and 4 * len(seen) * longest <= MAX_SCORE_BYTES
    shared_ns = sum(seen) * _SCORE_NS[heads, size] * Gpu().sms / gpu.sms
    return size if fits and shared_ns < longest * _WHOLE_ROW_KEY_NS else 0

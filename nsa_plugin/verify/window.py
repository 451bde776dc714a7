"""Check sampled rows of DeepSeek-V4's attention against the reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nsa_plugin.reference.window import window_sparse_attention
from nsa_plugin.verify.attention import compare_heads
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import Place


def compare_window(
    place: Place,
    name: str,
    caches: Sequence[tuple[torch.Tensor, int]],
    sinks: torch.Tensor,
    scale: float,
    q: torch.Tensor,
    out: torch.Tensor,
    window_slots: torch.Tensor,
    window_lengths: torch.Tensor,
    slots: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
) -> list[Comparison]:
    """`caches` has the window's cache and page size, and then those of the compressed one, if any.

    A graph's padding requests all write to the first page, so nothing is expected of their rows.
    """
    window = (*caches[0], window_slots, window_lengths)
    compressed = None if slots is None else (*caches[1], slots, lengths)
    expected = window_sparse_attention(q, window, compressed, sinks, scale)
    is_live = torch.arange(window_slots.shape[1], device=q.device) < window_lengths[:, None]
    is_padding = (is_live & (window_slots >= 0) & (window_slots < caches[0][1])).any(1)
    expected.masked_fill_(is_padding[:, None, None], torch.nan)
    return [compare_heads(place, name, expected, out)]

"""DeepSeek-V4's attention and its caches, in float64.

A cache and its selection are any tuple of (cache, page_size, slots, lengths), such as `CacheRows`.
"""

from __future__ import annotations

import torch

_ROWS_AT_ONCE = 4


def window_sparse_attention(
    q: torch.Tensor,
    window: tuple,
    compressed: tuple | None,
    sinks: torch.Tensor,
    scale: float,
    *,
    splits: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """This does not wait for the device, so the verifier can run it between replays."""
    result = torch.zeros_like(q, dtype=torch.float64)
    for first in range(0, len(q), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        selected = [
            _selected(rows, *source) for source in (window, compressed) if source is not None
        ]
        tokens, skipped = (torch.cat(each, 1) for each in zip(*selected, strict=True))
        scores = (q[rows].double() @ tokens.mT * scale).masked_fill(skipped[:, None], -torch.inf)
        sink = sinks.double()[:, None].expand(len(scores), -1, 1)
        weights = torch.cat([scores, sink], 2).softmax(2)[..., :-1]
        result[rows] = weights.masked_fill(skipped[:, None], 0) @ tokens
    return result if out is None else out.copy_(result)


def _selected(
    rows: slice,
    cache: torch.Tensor,
    page_size: int,
    slots: torch.Tensor,
    lengths: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return these rows' [rows, k, 512] tokens, with zeros where skipped, and which those are."""
    own = slots[rows].long()
    skipped = (own < 0) | (own >= len(cache) * page_size)
    if lengths is not None:
        skipped |= torch.arange(own.shape[1], device=own.device) >= lengths[rows, None]
    if not len(cache):
        return own.new_zeros(*own.shape, 512, dtype=torch.float64), skipped
    tokens = read_tokens(cache, page_size, own.masked_fill(skipped, 0).flatten())
    return tokens.view(*own.shape, 512).masked_fill_(skipped[..., None], 0), skipped


def _tokens_and_scales(cache: torch.Tensor, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return views of a cache's [pages, page_size, 576] tokens and [pages, page_size, 8] scales."""
    data = cache.view(torch.uint8)
    tokens, scales = data[:, : page_size * 576], data[:, page_size * 576 : page_size * 584]
    return tokens.unflatten(1, (page_size, 576)), scales.unflatten(1, (page_size, 8))


def read_tokens(cache: torch.Tensor, page_size: int, slots: torch.Tensor) -> torch.Tensor:
    """Return the [len(slots), 512] values that these slots stand for."""
    page, nth = slots // page_size, slots % page_size
    data, exponents = (each[page, nth] for each in _tokens_and_scales(cache, page_size))
    scales = torch.exp2(exponents[:, :7].double() - 127).repeat_interleave(64, 1)
    plain = data[:, :448].view(torch.float8_e4m3fn).double() * scales
    return torch.cat([plain, data[:, 448:].view(torch.bfloat16).double()], 1)


def write_tokens(
    cache: torch.Tensor, page_size: int, slots: torch.Tensor, values: torch.Tensor
) -> None:
    """Quantise [len(slots), 512] values into these slots, and leave each spare byte as it is."""
    groups = values[:, :448].float().unflatten(1, (7, 64))
    exponents = (groups.abs().amax(2) / 448).log2().ceil().clamp(min=-126)
    codes = (groups / torch.exp2(exponents)[..., None]).to(torch.float8_e4m3fn).flatten(1)
    rotary = values[:, 448:].bfloat16().contiguous()
    tokens, scales = _tokens_and_scales(cache, page_size)
    page, nth = slots // page_size, slots % page_size
    tokens[page, nth] = torch.cat([codes.view(torch.uint8), rotary.view(torch.uint8)], 1)
    scales[page, nth, :7] = (exponents + 127).to(torch.uint8)

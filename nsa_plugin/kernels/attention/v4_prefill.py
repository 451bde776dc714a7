"""DeepSeek-V4's attention in prefill, where neighbouring rows share most of their tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import cache_rows, portable
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.layouts import V4_FP8

_BAND_HEADS, _TILE = 64, 64
"""A band's rows have so many heads together, and attend to so many tokens at a time."""
_UNION_THREADS, _THREADS, _SHARED_BYTES = 256, 512, 226 * 1024

_Arguments = arguments.structure(
    window=cache_rows.Packed,
    compressed=cache_rows.Packed,
    sinks=arguments.POINTER,
    keys=arguments.POINTER,
    masks=arguments.POINTER,
    tiles=arguments.POINTER,
    out=arguments.POINTER,
    capacity=arguments.INT64,
    out_row_stride=arguments.INT64,
    out_head_stride=arguments.INT64,
    rows=arguments.INT32,
    heads=arguments.INT32,
    bands=arguments.INT32,
    shares=arguments.INT32,
    scale_log2=arguments.FLOAT,
)


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    return V4_FP8.macros() | {
        "TILE": _TILE,
        "LAUNCH_UNION_THREADS": _UNION_THREADS,
        "LAUNCH_THREADS": _THREADS,
        "LAUNCH_SHARED_BYTES": _SHARED_BYTES,
    }


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


def window_prefill_attention(
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return what `window_sparse_attention` does, faster where neighbouring rows share tokens.

    Bands of 4 rows, or 8 with up to 8 heads, attend together over the union of their tokens. Any
    selection is right, and a band may span requests. It takes a temporary of 5 bytes for each entry
    of the two tables of slots.

    A row's last bits depend on the other rows of its band. A token that is not finite leaves the
    rows that select it undefined, and changes no other.
    """
    caches = cache_rows.flatten(window, compressed)
    return _window_prefill_attention(q, sinks, scale, *caches, out=out)


@operator(lambda q, **_: q.new_empty(q.shape))
def _window_prefill_attention(
    q: torch.Tensor,
    sinks: torch.Tensor,
    scale: float,
    window_cache: torch.Tensor,
    window_page_size: int,
    window_slots: torch.Tensor,
    window_lengths: torch.Tensor | None,
    cache: torch.Tensor | None,
    page_size: int | None,
    slots: torch.Tensor | None,
    lengths: torch.Tensor | None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    window = CacheRows(window_cache, window_page_size, window_slots, window_lengths)
    compressed = cache_rows.optional(cache, page_size, slots, lengths)
    out = cache_rows.checked_output(q, window, compressed, sinks, scale, out)
    if out.numel():
        run = _run_on_hopper if cuda.is_hopper(q.device) else portable.window
        run(q, window, compressed, sinks, scale, out)
    return out


def head_share(heads: int) -> int:
    """Return how many of each row's heads a band takes at a time."""
    return 8 if heads <= 8 else 16


@functools.cache
def load(share: int, device: torch.device) -> tuple[cuda.CudaKernel, cuda.CudaKernel]:
    """Return the kernel that lists the bands' tokens, and the one that attends."""
    cubin = cuda.compile_for_hopper(SOURCE, HEADS=share)
    kernel = functools.partial(cuda.CudaKernel, cubin, device=device)
    return kernel("union_kernel"), kernel("band_kernel")


def _run_on_hopper(
    q: torch.Tensor,
    window: CacheRows,
    compressed: CacheRows | None,
    sinks: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    rows, heads, _ = q.shape
    share = head_share(heads)
    band_rows, shares = _BAND_HEADS // share, cdiv(heads, share)
    bands = cdiv(rows, band_rows)
    capacity = _TILE * max(1, cdiv(band_rows * cache_rows.entries(window, compressed), _TILE))
    # One allocation holds [bands, capacity] int32 keys, as many bytes of masks, and [bands] int32.
    entries = bands * capacity
    scratch = q.new_empty(5 * entries + 4 * bands, dtype=torch.uint8)
    keys, out_strides = scratch.data_ptr(), out.stride()
    packed = _Arguments(
        window=cache_rows.pack(window),
        compressed=cache_rows.pack(compressed),
        sinks=sinks.data_ptr(),
        keys=keys,
        masks=keys + 4 * entries,
        tiles=keys + 5 * entries,
        out=out.data_ptr(),
        capacity=capacity,
        out_row_stride=out_strides[0],
        out_head_stride=out_strides[1],
        rows=rows,
        heads=heads,
        bands=bands,
        shares=shares,
        scale_log2=scale * math.log2(math.e),
    )
    list_tokens, attend = load(share, q.device)
    list_tokens.launch((bands, 1, 1), _UNION_THREADS, [packed])
    attend.launch(
        (min(bands * shares, cuda.sms(q.device)), 1, 1),
        _THREADS,
        [cuda.tile_map(q, band_rows, share), packed],
        shared_bytes=_SHARED_BYTES,
    )

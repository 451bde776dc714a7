"""Device functions that the metadata kernels share.

Each request has WIDTH places; in a ragged batch only its first `extend_lens` are rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_plugin.metadata import MAX_LENGTH

_MAX_LENGTH = tl.constexpr(MAX_LENGTH)


class Batch(NamedTuple):
    """The raw batch. A step is twice a vector's stride, plus 1 if it is int64."""

    seq_lens: tl.tensor
    seq_step: tl.tensor
    extend_lens: tl.tensor
    extend_step: tl.tensor
    size: tl.tensor
    length_offset: tl.tensor


@triton.jit
def pick(pointers: tl.tuple, which: tl.tensor) -> tl.tensor:
    """Return `pointers[which]` for a run-time `which`."""
    chosen = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        chosen = tl.where(which == index, pointers[index], chosen)
    return chosen


@triton.jit
def load_index(values: tl.tensor, step: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load int32 or int64 with one binary, saturating what does not fit in int32."""
    is_wide = step % 2
    words = values.to(tl.pointer_type(tl.int32)) + index.to(tl.int64) * (step // 2 << is_wide)
    low, high = tl.load(words, mask, other=0), tl.load(words + is_wide, mask, other=0)
    return tl.where((is_wide == 0) | (high == low >> 31), low, (high >> 31) ^ 0x7FFFFFFF)


@triton.jit
def cache_length(batch: Batch, request: tl.tensor) -> tl.tensor:
    """Return the requests' cache lengths, 0 past the batch."""
    present = request < batch.size
    length = load_index(batch.seq_lens, batch.seq_step, request, present)
    clamped = tl.minimum(tl.maximum(length, 0), _MAX_LENGTH)
    return tl.where(present, clamped + batch.length_offset, 0)


@triton.jit
def row_count(
    batch: Batch, request: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Return how many rows the requests have, 0 past the batch."""
    present = request < batch.size
    if RAGGED:
        given = load_index(batch.extend_lens, batch.extend_step, request, present)
        count = tl.minimum(tl.maximum(given, 0), WIDTH)
    else:
        count = tl.where(present, WIDTH, 0)
    return count


@triton.jit
def row_lengths(
    batch: Batch, place: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    """Return the length at each place, 0 where it is no row, and whether it is one."""
    request, nth = place // WIDTH, place % WIDTH
    count = row_count(batch, request, WIDTH, RAGGED)
    length = tl.maximum(cache_length(batch, request) - count + 1 + nth, 0)
    return tl.where(nth < count, length, 0), nth < count


@triton.jit
def row_numbers(
    place: tl.tensor, is_row: tl.tensor, rows_before: tl.tensor, RAGGED: tl.constexpr
) -> tl.tuple:
    """Return the packed row of each place in a block, and the count of rows up to its end."""
    if RAGGED:
        row = rows_before + tl.cumsum(is_row.to(tl.int32), 0) - 1
        rows_before += tl.sum(is_row.to(tl.int32), 0)
    else:
        row = place
    return row, rows_before

"""Device functions that write the two schedules which depend on the row lengths.

Their layouts are DeepGEMM's and SGLang's. The serving backend compares them with those
libraries' own at start-up.
"""

import triton
import triton.language as tl

from nsa_plugin.kernels.metadata.rows import Batch, row_lengths, row_numbers

SEGMENT = tl.constexpr(256)
"""Tokens in one unit of the indexer's work."""


@triton.jit
def write_indexer_schedule(
    schedule: tl.tensor,
    entry: tl.tensor,
    batch: Batch,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    WORKERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write (row, segment within it) at which the workers numbered `entry` start.

    All rows' segments are dealt out in order, evenly, the last workers taking the remainder.
    """
    places = batch.size * WIDTH
    total = 0
    start = 0
    while start < places:
        length, _ = row_lengths(batch, start + tl.arange(0, BLOCK), WIDTH, RAGGED)
        total += tl.sum(tl.cdiv(length, SEGMENT), 0)
        start += BLOCK
    first = entry * (total // WORKERS) + tl.maximum(entry - WORKERS + total % WORKERS, 0)

    rows_done = tl.zeros_like(entry)
    segments_done = tl.zeros_like(entry)
    carry = 0
    start = 0
    while start < places:
        length, is_row = row_lengths(batch, start + tl.arange(0, BLOCK), WIDTH, RAGGED)
        segments = tl.cdiv(length, SEGMENT)
        ends = carry + tl.cumsum(segments, 0)
        done = is_row[None, :] & (ends[None, :] <= first[:, None])
        rows_done += tl.sum(done.to(tl.int32), 1)
        segments_done += tl.sum(tl.where(done, segments[None, :], 0), 1)
        carry += tl.sum(segments, 0)
        start += BLOCK
    tl.store(schedule + 2 * entry, tl.where(first < total, rows_done, places), entry <= WORKERS)
    tl.store(schedule + 2 * entry + 1, first - segments_done, entry <= WORKERS)


@triton.jit
def write_topk_plan(
    plan: tl.tensor,
    batch: Batch,
    limits: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Choose a length threshold and list the rows above it. `limits` is two 8-vectors."""
    thresholds, most = limits
    places = batch.size * WIDTH
    longer = tl.zeros_like(thresholds)
    start = 0
    while start < places:
        length, _ = row_lengths(batch, start + tl.arange(0, BLOCK), WIDTH, RAGGED)
        longer += tl.sum((length[None, :] > thresholds[:, None]).to(tl.int32), 1)
        start += BLOCK
    # Past the highest limit that fails, or the highest there is.
    failed = tl.max(tl.where(longer > most, thresholds, 0), 0)
    threshold = tl.min(tl.where(thresholds > failed, thresholds, tl.max(thresholds, 0)), 0)
    count = tl.max(tl.where(thresholds == threshold, longer, 0), 0)
    tl.store(plan, threshold)
    tl.store(plan + 1, count)

    listed = 0
    rows_before = 0
    start = 0
    while listed < count:
        place = start + tl.arange(0, BLOCK)
        length, is_row = row_lengths(batch, place, WIDTH, RAGGED)
        row, rows_before = row_numbers(place, is_row, rows_before, RAGGED)
        is_long = length > threshold
        item = plan + 2 * (listed + tl.cumsum(is_long.to(tl.int32), 0))
        tl.store(item, row, is_long)
        tl.store(item + 1, length, is_long)
        start += BLOCK
        listed = tl.where(start < places, listed + tl.sum(is_long.to(tl.int32), 0), count)


@triton.jit
def limit_vectors(LIMITS: tl.constexpr) -> tl.tuple:
    """Spread up to eight limits over two 8-vectors, repeating the last."""
    lane = tl.arange(0, 8)
    thresholds = tl.zeros_like(lane)
    most = tl.zeros_like(lane)
    for index in tl.static_range(len(LIMITS)):
        thresholds = tl.where(lane >= index, LIMITS[index][0], thresholds)
        most = tl.where(lane >= index, LIMITS[index][1], most)
    return thresholds, most

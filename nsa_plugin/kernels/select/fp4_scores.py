"""The scores of DeepSeek-V4.1's indexer, straight from its paged FP4 keys."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_int,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.layouts import INDEX_FP4
from nsa_plugin.kernels.select import fp4_portable
from nsa_plugin.kernels.select.fp4_portable import BLOCK_KEYS, Scoring

MAX_HEADS, MAX_PAGE_SIZE, MAX_WIDTH = 256, 2**16, 2**30


def _columns(page_size: int, page_table: torch.Tensor, blocks: torch.Tensor | None) -> int:
    return page_table.shape[1] * page_size if blocks is None else blocks.shape[1] * BLOCK_KEYS


@operator(
    lambda q, page_size, page_table, blocks, **_: q.new_empty(
        q.shape[0], _columns(page_size, page_table, blocks), dtype=torch.float32
    )
)
def fp4_index_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    page_size: int,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    blocks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each row's score for each key: the weighted sum over heads of max(0, q · k).

    q: [rows, heads, 128] bf16, with rows and heads strided, and aligned to 16 bytes.
    weights: [rows, heads] bf16 or float32, with any row stride.
    cache: [cache pages, page bytes] uint8, with pages aligned to 16 bytes. A page holds 64 bytes
        of e2m1 codes for each key, with the even channel in the low nibble, then 4 bytes of scales
        for each key, then any padding. A scale covers 32 channels, and is an exponent biased by
        127, or 255 for NaN.
    page_size: the keys in a page, a multiple of 8.
    page_table: [requests, pages] int32, with any row stride. Each request has `rows / requests`
        consecutive rows. A key whose page is not in the cache scores -inf.
    lengths: [rows] int32. A row sees so many of its request's first keys, and at most all of the
        table's. Later keys may hold anything, and their scores are unspecified.
    blocks: [rows, n] int32, with any row stride. Only these blocks of 8 keys are then scored, in
        this order. A negative block, or a key that the row does not see, scores -inf.
    out: [rows, pages * page_size] float32, or with `blocks` [rows, 8 * n], with any row stride.

    Keys, products and sums have float32's range. A score's bits depend only on its query, its
    weights and its key.
    """
    check_tensor("q", q, (None, None, INDEX_FP4.channels), BF16, strided=True)
    (rows, heads, _), device = q.shape, q.device
    check_int("the heads of q", heads, 1, MAX_HEADS)
    check_aligned("q", q, 16)
    check_tensor("weights", weights, (rows, heads), (*BF16, torch.float32), device, strided=True)
    _check_cache(cache, page_size, device)
    check_tensor("page_table", page_table, (None, None), INT32, device, strided=True)
    requests, pages = page_table.shape
    if rows and (not requests or rows % requests):
        raise ValueError(f"page_table has {requests} requests, which cannot share {rows} rows")
    check_int("the keys in a row of page_table", pages * page_size, 0, MAX_WIDTH)
    check_tensor("lengths", lengths, (rows,), INT32, device)
    if blocks is not None:
        check_tensor("blocks", blocks, (rows, None), INT32, device, strided=True)
        check_int("the width of blocks", blocks.shape[1], 0, MAX_WIDTH // BLOCK_KEYS)
    inputs = Scoring(q, weights, cache, page_table, lengths, blocks)
    shape = (rows, _columns(page_size, page_table, blocks))
    if out is None:
        out = q.new_empty(shape, dtype=torch.float32)
    else:
        check_tensor("out", out, shape, (torch.float32,), device, strided=True)
        claim_output("out", out, **inputs._asdict())

    if out.numel():
        fp4_portable.score(inputs, page_size, out)
    return out


def _check_cache(cache: torch.Tensor, page_size: int, device: torch.device) -> None:
    check_int("page_size", page_size, BLOCK_KEYS, MAX_PAGE_SIZE)
    if page_size % BLOCK_KEYS:
        raise ValueError(f"page_size must be a multiple of {BLOCK_KEYS}, got {page_size}")
    check_tensor("cache", cache, (None, None), (torch.uint8,), device, strided=True)
    check_int("the pages of cache", len(cache), 0)
    if cache.shape[1] < (needed := page_size * INDEX_FP4.token_bytes):
        raise ValueError(
            f"cache must have {needed} bytes for a page of {page_size} keys, got {cache.shape[1]}"
        )
    check_aligned("cache", cache, 16)

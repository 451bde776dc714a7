"""Attention over a selection, in float64."""

from __future__ import annotations

import itertools
import math

import torch

from nsa_plugin.reference.select import selected_pages

_ROWS_AT_ONCE = 4


def sparse_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    *,
    block_size: int | None = None,
) -> torch.Tensor:
    """Masked float64 attention of [B, Hq, d] over [pages, page_size, H, d] caches."""
    page_size, heads = key_cache.shape[1:3]
    grouped = query.double().unflatten(1, (heads, -1)) / query.shape[-1] ** 0.5
    result = torch.zeros_like(grouped)
    for request, length in enumerate(seq_lens.tolist()):
        token = torch.arange(length, device=query.device)
        where = (page_table[request, token // page_size], token % page_size)
        for head in range(heads):
            mine = indices[head, offsets[request] : offsets[request + 1]].tolist()
            chosen = selected_pages(mine, length, page_size, block_size or page_size)
            if chosen:
                hidden = ~torch.isin(token // page_size, token.new_tensor(chosen))
                scores = grouped[request, head] @ key_cache[:, :, head][where].double().T
                values = value_cache[:, :, head][where].double().masked_fill(hidden[:, None], 0)
                result[request, head] = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values
    return result.flatten(1, 2)


def _probabilities(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Return the softmax of [..., heads, keys] scores. A sink is one more key, without a value."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.double()[:, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def sparse_mla_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    *,
    splits: int | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    key_dtype: torch.dtype = torch.float64,
    scale_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """This does not wait for the device, so the verifier can run it between replays.

    `key_dtype` is what an FP8 cache's rows are rounded to. FlashMLA reads them as bf16, and where
    it widens them itself, it first rounds their scales to that `scale_dtype` too.
    """
    queries = torch.cat([q_nope, q_rope], -1).double()
    result = torch.zeros_like(queries[..., :512])
    for first in range(0, len(slots) if len(kv_cache) else 0, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        own = slots[rows].long()
        skipped = (own < 0) | (own >= len(kv_cache))
        keys = read_kv(kv_cache, own.masked_fill(skipped, 0).flatten(), scale_dtype)
        keys = keys.view(*own.shape, queries.shape[2])
        keys = keys.to(key_dtype).double().masked_fill_(skipped[..., None], 0)
        scores = (queries[rows] @ keys.mT * scale).masked_fill(skipped[:, None], -torch.inf)
        weights = _probabilities(scores, sinks).masked_fill(skipped[:, None], 0)
        result[rows] = weights @ keys[..., :512]
    return result if out is None else out.copy_(result)


def masked_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    scale: float,
    *,
    max_seqlen_k: int | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    rows: list[int] | None = None,
) -> torch.Tensor:
    """With `rows`, the result has those queries alone."""
    visible: dict[int, range] = {}
    bounds = itertools.pairwise(zip(cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), strict=True))
    for (first_query, first_key), (end_query, end_key) in bounds:
        for row in range(first_query, end_query):
            visible[row] = range(first_key, end_key - (end_query - 1 - row))
    rows = list(range(len(q))) if rows is None else rows
    result = q.new_zeros(len(rows), *v.shape[1:], dtype=torch.float64)
    for place, row in enumerate(rows):
        own, seen = indices[row].long(), visible.get(row, range(0))
        chosen = own[(own >= seen.start) & (own < seen.stop)].unique()
        scores = torch.einsum("hd,khd->hk", q[row].double(), k[chosen].double()) * scale
        weights = _probabilities(scores, sinks)
        result[place] = torch.einsum("hk,khd->hd", weights, v[chosen].double())
    return result if out is None else out.copy_(result)


def read_kv(
    kv_cache: torch.Tensor, slots: torch.Tensor, scale_dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Return the [len(slots), channels] values that slots of a bf16 or FP8 cache stand for."""
    if kv_cache.dtype == torch.bfloat16:
        return kv_cache[slots].double()
    codes, scales, rotary = kv_cache.view(torch.uint8)[slots].split([512, 16, 128], 1)
    latent = codes.view(torch.float8_e4m3fn).double()
    latent *= scales.view(torch.float32).to(scale_dtype).repeat_interleave(128, 1)
    return torch.cat([latent, rotary.view(torch.bfloat16).double()], 1)


def as_fp8_rows(k_nope: torch.Tensor, k_rope: torch.Tensor) -> torch.Tensor:
    """Return tokens as the [tokens, 656] bytes of an FP8 cache."""
    groups = k_nope.float().unflatten(1, (4, 128))
    peaks = groups.abs().amax(2, keepdim=True)
    scales = (peaks / 448).clamp(min=torch.finfo(torch.float32).tiny).where(peaks != 0, 0)
    codes = (groups / scales.where(scales != 0, 1)).to(torch.float8_e4m3fn)
    fields = (codes.flatten(1), scales.flatten(1), k_rope.contiguous())
    return torch.cat([field.view(torch.uint8) for field in fields], 1)


def store_fp8_kv(
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    first_slot: int = 0,
) -> None:
    kept = (slots >= first_slot) & (slots < len(kv_cache))
    kv_cache.view(torch.uint8)[slots[kept].long()] = as_fp8_rows(k_nope, k_rope)[kept]


def pack_queries(q_nope: torch.Tensor, q_rope: torch.Tensor, ranks: int) -> torch.Tensor:
    q = torch.cat([q_nope, q_rope], 2)
    padded = torch.cat([q, q.new_zeros(-len(q) % ranks, *q.shape[1:])])
    return padded.view(ranks, len(padded) // ranks, *q.shape[1:]).transpose(1, 2)


def cut_rows(
    q_nope: torch.Tensor, q_rope: torch.Tensor, slots: torch.Tensor, least_rows: int = 0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the queries, slots and lengths of two parts a row, padded as FlashMLA needs them."""
    more_rows, pad = max(least_rows - len(slots), 0), torch.nn.functional.pad
    queries = pad(torch.cat([q_nope, q_rope], 2), (0, 0, 0, -q_nope.shape[1] % 64, 0, more_rows))
    padded = pad(slots, (0, -slots.shape[1] % 256, 0, more_rows), value=-1)
    parts = padded.reshape(2 * len(padded), padded.shape[1] // 2)
    ends = [
        max((i for i, s in enumerate(part) if s >= 0), default=0) + 1 for part in parts.tolist()
    ]
    return queries.repeat_interleave(2, 0), parts, slots.new_tensor(ends)


def merge_parts(
    values: torch.Tensor, log_sums: torch.Tensor, base: float, out: torch.Tensor
) -> torch.Tensor:
    rows, heads, _ = out.shape
    values, log_sums = (
        each[: 2 * rows, :heads].double().unflatten(0, (rows, 2)) for each in (values, log_sums)
    )
    is_empty = log_sums.isinf()
    weights = (log_sums * math.log(base)).masked_fill(is_empty, -torch.inf).softmax(1)
    return out.copy_((weights[..., None] * values).masked_fill(is_empty[..., None], 0).sum(1))

"""Check sampled rows of block-sparse attention: the slots that it gathered, and its output."""

from __future__ import annotations

from functools import partial

import torch

from nsa_plugin.verify.attention import compare_heads
from nsa_plugin.verify.block_rows import SampledRows, read_cache
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import (
    Evidence,
    EvidenceKind,
    Place,
    VerificationError,
    first_difference,
)


def compare_gathered(
    place: Place,
    name: str,
    rows: SampledRows,
    block_size: int,
    cache_slots: int,
    blocks: torch.Tensor,
    gathered: torch.Tensor,
) -> list[Comparison]:
    """Both are [rows, KV heads, n]. `gathered` has each block's first slot, or -1."""
    blocks, actual = blocks.flatten(1).clone(), gathered.flatten(1).clone()
    tokens = blocks.long() * block_size
    is_seen = (tokens >= 0) & (tokens <= rows.positions[:, None])
    expected = rows.slots(tokens).where(is_seen, -1).int().where(rows.is_known[:, None], actual)
    settings = {"block_size": block_size, "page_size": rows.page_size, "cache_slots": cache_slots}
    explain = partial(_with_evidence, place, name, rows, settings, blocks, expected, actual)
    return [Comparison((expected != actual).any(), explain)]


def _with_evidence(
    place: Place,
    name: str,
    rows: SampledRows,
    settings: dict[str, int],
    blocks: torch.Tensor,
    expected: torch.Tensor,
    actual: torch.Tensor,
) -> VerificationError | None:
    """Attach the first wrong row, and the pages of its request."""
    if error := first_difference(place, name, expected, actual):
        row, position = error.row, int(rows.positions[error.row])
        tensors = {
            "page_starts": rows.page_starts[row, : position // rows.page_size + 1].int(),
            "blocks": blocks[row],
            "expected": expected[row],
            "actual": actual[row],
        }
        settings = settings | {"position": position}
        error.evidence = Evidence(settings, tensors, EvidenceKind.GATHERED_BLOCKS)
    return error


def compare_attention(
    place: Place,
    name: str,
    rows: SampledRows,
    block_size: int,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    scale: float,
    v_scale: float,
    blocks: torch.Tensor,
    q: torch.Tensor,
    out: torch.Tensor,
) -> list[Comparison]:
    """`blocks` is [rows, KV heads, n], and `q` and `out` are [rows, heads, width]."""
    inside, by_head = torch.arange(block_size, device=q.device), []
    for head, queries in enumerate(q.double().chunk(k_cache.shape[1], 1)):
        tokens = (blocks[:, head, :, None].long() * block_size + inside).flatten(1)
        is_seen, slots = (tokens >= 0) & (tokens <= rows.positions[:, None]), rows.slots(tokens)
        logits = queries @ read_cache(k_cache[:, head], slots).mT * scale
        weights = logits.where(is_seen[:, None], -torch.inf).softmax(2)
        values = read_cache(v_cache[:, head], slots).where(is_seen[..., None], 0)
        by_head.append(weights @ values * v_scale)
    expected = torch.cat(by_head, 1).where(rows.is_known[:, None, None], torch.nan)
    return [compare_heads(place, name, expected, out)]

"""Check sampled rows of our attention and top-k against the reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from nsa_plugin.reference import attention, select
from nsa_plugin.verify.comparison import Comparison, compare
from nsa_plugin.verify.report import Place, VerificationError

TOLERANCE = 0.02
"""Of a head's output, relative to its norm. A right kernel's error is about a tenth of this."""
PADDING_SLOTS = 64
"""A graph's padding requests all write to the first page, so what was read there is unknown."""


def compare_gathered(
    place: Place,
    name: str,
    kv_cache: torch.Tensor,
    scale: float,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    slots: torch.Tensor,
    out: torch.Tensor,
    key_dtype: torch.dtype = torch.float64,
    scale_dtype: torch.dtype = torch.float32,
    sinks: torch.Tensor | None = None,
) -> list[Comparison]:
    inputs = (q_nope, q_rope, kv_cache, slots, scale)
    expected = attention.sparse_mla_attention(
        *inputs, sinks=sinks, key_dtype=key_dtype, scale_dtype=scale_dtype
    )
    is_unknown = ((slots >= 0) & (slots < PADDING_SLOTS)).any(1)
    expected.masked_fill_(is_unknown[:, None, None], torch.nan)
    return [compare_heads(place, name, expected, out)]


def compare_masked(
    place: Place,
    name: str,
    inputs: tuple,
    sinks: torch.Tensor | None,
    rows: Sequence[int],
    out: torch.Tensor,
) -> list[Comparison]:
    """`inputs` are `masked_attention`'s, whole."""
    expected = attention.masked_attention(*inputs, sinks=sinks, rows=list(rows))
    return [compare_heads(place, name, expected, out)]


def compare_topk(
    place: Place,
    name: str,
    page_size: int,
    names: Sequence[str],
    picked: torch.Tensor,
    *tensors: torch.Tensor,
    **whole: torch.Tensor,
) -> list[Comparison]:
    """`names` say which of `select_topk`'s arguments `tensors` are. `whole` has the others."""
    named: dict = dict(zip(names, tensors, strict=True)) | whole
    expected = select.select_topk(**named, k=picked.shape[1], page_size=page_size)
    return [compare(place, name, expected, picked)]


def compare_pooled_selections(
    place: Place,
    name: str,
    tokens: Sequence[torch.Tensor],
    scores: Sequence[torch.Tensor],
    expected: torch.Tensor,
    actual: torch.Tensor,
) -> Comparison:
    """Stock's top-k orders and breaks ties by chance, so the selected tokens' scores are compared.

    For each row, `tokens` has the entries that it may hold, and `scores` has their scores.
    """

    def descending(selection: torch.Tensor) -> torch.Tensor:
        result = scores[0].new_full(selection.shape, -torch.inf)
        for row, entries, own, own_scores in zip(result, selection, tokens, scores, strict=True):
            chosen = own_scores[torch.isin(own, entries)].nan_to_num().sort(descending=True).values
            row[: len(chosen)] = chosen[: len(row)]
        return result

    return compare(place, name, descending(expected), descending(actual))


def compare_heads(
    place: Place, name: str, expected: torch.Tensor, actual: torch.Tensor
) -> Comparison:
    """Where an input was not finite, nothing is expected."""
    difference, size = (actual - expected).norm(dim=2), expected.norm(dim=2)
    wrong = size.isfinite() & ~(difference <= TOLERANCE * size)
    return Comparison(
        wrong.any(), partial(_first_head, place, name, expected, actual.clone(), wrong)
    )


def _first_head(
    place: Place, name: str, expected: torch.Tensor, actual: torch.Tensor, wrong: torch.Tensor
) -> VerificationError:
    row, head = wrong.nonzero()[0].tolist()
    difference = actual[row, head] - expected[row, head]
    channel = int(difference.abs().argmax())
    return VerificationError(
        *place,
        name,
        row,
        head,
        round(expected[row, head, channel].item(), 5),
        round(actual[row, head, channel].item(), 5),
        int(wrong.sum()),
        note=f"head {head}, relative error {difference.norm() / expected[row, head].norm():.2g}",
    )

"""Judge the indexer's quantised queries and keys, for the verifier and for `nsa-plugin check`."""

from __future__ import annotations

import torch

from nsa_plugin.reference import indexer as reference
from nsa_plugin.verify.comparison import Comparison, compare
from nsa_plugin.verify.report import Place

_ROUNDING = 2**-7
"""What the steps' roundings to bf16 may add, relative to a vector's largest value."""


def compare_queries(
    place: Place,
    name: str,
    cos_sin: torch.Tensor,
    gate_scale: float,
    queries: torch.Tensor,
    gates: torch.Tensor,
    positions: torch.Tensor,
    codes: torch.Tensor,
    weights: torch.Tensor,
) -> list[Comparison]:
    """Judge `index_queries`. Rows are tokens, and columns heads or all their channels."""
    expected = reference.rotated(queries, positions, cos_sin)
    least, gate = _least_scale(expected), gates.double()[..., None] * gate_scale
    codes = codes.view(torch.float8_e4m3fn).double()
    # Near a power of two, rounding decides between two scales. The weight says which was taken.
    lower, upper = (2 ** (least * (1 + side * _ROUNDING)).log2().ceil() for side in (-1, 1))
    took_upper = weights[..., None].abs() > 1.5 * (gate * lower).abs()
    took_upper |= (gate == 0) & (codes.abs().amax(-1, keepdim=True) < 336)
    scale = torch.where(took_upper, upper, lower)
    weight = gate * scale
    return [
        _within(place, f"{name} weights", weight, weights[..., None], weight.abs() * 1e-5),
        _within(place, f"{name} queries", expected, codes * scale, _bound(expected, scale)),
    ]


def compare_keys(
    place: Place,
    name: str,
    norm: tuple[torch.Tensor, torch.Tensor, float],
    cos_sin: torch.Tensor,
    cache: torch.Tensor,
    keys: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    first_slot: int = 0,
) -> list[Comparison]:
    """Judge `store_index_keys`, for the tokens whose slots are `first_slot` or later."""
    own = (slots >= first_slot) & (slots < len(cache) * 64)
    expected = reference.index_keys(keys, *norm, positions, cos_sin).where(own[:, None], torch.nan)
    codes, scale = reference.read_index_keys(cache, slots * own)
    least = _least_scale(expected)
    return [
        _within(place, f"{name} key scales", least, scale, least * 2 * _ROUNDING),
        _within(place, f"{name} keys", expected, codes * scale, _bound(expected, least)),
    ]


def _least_scale(vectors: torch.Tensor) -> torch.Tensor:
    return vectors.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448


def _bound(expected: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Half a step of e4m3, and the earlier roundings."""
    return expected.abs() / 16 + scale * (2**-10 + 448 * _ROUNDING)


def _within(
    place: Place, name: str, expected: torch.Tensor, actual: torch.Tensor, bound: torch.Tensor
) -> Comparison:
    """Where an input was not finite, nothing is expected."""
    wrong = expected.isfinite() & ~((expected - actual).abs() <= bound)
    return compare(place, name, expected, actual, wrong.flatten(1))

"""Check a step of DeepSeek-V4's compressor after its replay, without waiting for the device.

The host never learns which rows of the plan count. So no row is dropped: one that does not count
reads entry 0 of each tensor, and is masked in the comparison.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from nsa_plugin.reference import compress as reference
from nsa_plugin.verify.comparison import Comparison, compare_large
from nsa_plugin.verify.report import Place

MAX_GROUPS = {4: 256, 128: 16}
"""By ratio, the most groups whose cached rows are checked. Their windows take at most 32 MiB."""
_OVERWRITTEN = "this slot was both read and written by a step that was called disjoint"


class _Groups(NamedTuple):
    """The rows of a plan. Where `is_closed` is false, the other fields are safe to index with."""

    is_closed: torch.Tensor
    """[groups]: whether the row closes a group of a request that is not padding."""
    token: torch.Tensor
    """[groups]: the step's token that closes it."""
    position: torch.Tensor
    """[groups]: that token's position in its request."""
    is_old: torch.Tensor
    """[groups, window]: whether a token of the window exists, and comes from the state."""
    state_slots: torch.Tensor
    """[groups, window]: where those tokens are in the state."""


def check_compress(
    place: Place,
    name: str,
    state: torch.Tensor,
    cache: torch.Tensor,
    page_size: int,
    weights: tuple[torch.Tensor, torch.Tensor, torch.Tensor, float],
    kv_score: torch.Tensor,
    out_loc: torch.Tensor,
    groups: torch.Tensor,
    writes: torch.Tensor | None = None,
) -> list[Comparison]:
    """Check a `compress_into_cache` step that overwrote none of the state which it read.

    The state must be exact, and the cache within one quantisation step. Rows are tokens.
    `weights` is (ape as loaded, norm weight, freqs_cis, eps).

    If more than `MAX_GROUPS` groups close, the cache is checked for that many, spread evenly from
    the first to the last. A graph's padding requests all share cache slot 0 and one ring, so what
    they wrote there is not checked. Nor is a row whose inputs are not finite, or any row that the
    plan does not name.
    """
    ape, norm_weight, _, _ = weights
    plan = _read_groups(groups, out_loc, len(ape), is_decode=writes is None)
    if writes is None:
        slots = groups.view(torch.int32)[:, 1].long()
        tokens = torch.arange(len(slots), device=slots.device)
    else:
        tokens, slots = writes.view(torch.int32).long().T.contiguous()
    state_name, read = f"{name} state", plan.state_slots
    stored = _compare_state(place, state_name, state, kv_score, tokens, slots)
    is_lost = plan.is_old & (_occurrences(read, slots) > 0)
    lost = compare_large(place, state_name, read, read, is_lost, plan.token, _OVERWRITTEN)

    sample = _sample(plan, MAX_GROUPS[len(ape)])
    expected = _expected_rows(sample, state, kv_score, weights)
    locations = out_loc[sample.token] * sample.is_closed
    actual, _ = reference.read_cache(cache, locations, len(norm_weight), page_size)
    is_near = (expected - actual).abs() <= reference.cache_step(expected)
    wrong = sample.is_closed[:, None] & expected.isfinite() & ~is_near
    cached = compare_large(place, f"{name} cache", expected, actual, wrong, sample.token)
    return [stored, lost, cached]


def _read_groups(
    groups: torch.Tensor, out_loc: torch.Tensor, ratio: int, is_decode: bool
) -> _Groups:
    """Unpack SGLang's plan, whose format `WindowMetadata.c4_groups` describes."""
    window = 8 if ratio == 4 else 128
    nth = torch.arange(window, device=groups.device)
    length, packed, earlier_page, later_page = groups.view(torch.int32).long().unbind(1)
    if is_decode:
        token, is_old = torch.arange(len(groups), device=groups.device), nth < window - 1
    else:
        token, is_old = packed & 0xFFFF, nth < (packed[:, None] >> 16 & 0xFFFF)
    is_closed = (length > 0) & (length % ratio == 0)
    token = token * is_closed
    is_closed &= out_loc[token] > 0
    is_old = is_old & is_closed[:, None] & (nth >= window - length[:, None])
    page = torch.where(nth < window - ratio, earlier_page[:, None], later_page[:, None])
    position = length.where(is_closed, ratio) - 1
    return _Groups(is_closed, token, position, is_old, (page * ratio + nth % ratio) * is_old)


def _occurrences(values: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """Count how often each value occurs in a vector. `torch.isin` may wait for the device."""
    ordered = among.sort().values
    return torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)


def _compare_state(
    place: Place,
    name: str,
    state: torch.Tensor,
    kv_score: torch.Tensor,
    tokens: torch.Tensor,
    slots: torch.Tensor,
) -> Comparison:
    """Each of `tokens` must be in its slot of the state, unless another token shares that slot."""
    is_kept = (slots >= 0) & (_occurrences(slots, slots) == 1)
    expected, actual = kv_score[tokens * is_kept].to(state.dtype), state[slots * is_kept]
    wrong = is_kept[:, None] & (expected != actual) & ~(expected.isnan() & actual.isnan())
    return compare_large(place, name, expected, actual, wrong, tokens)


def _sample(plan: _Groups, limit: int) -> _Groups:
    """Return at most `limit` rows: all closed groups if they fit, or else evenly spaced ones."""
    count = len(plan.token)
    if count <= limit:
        return plan
    closed_so_far = plan.is_closed.cumsum(0)
    closed = closed_so_far[-1:]
    steps = torch.arange(limit, device=closed.device)
    ranks = 1 + steps * (closed.clamp(min=limit) - 1) // (limit - 1)
    rows = torch.searchsorted(closed_so_far, ranks).clamp(max=count - 1)
    return _Groups(*(field[rows] for field in plan))._replace(is_closed=ranks <= closed)


def _expected_rows(
    groups: _Groups,
    state: torch.Tensor,
    kv_score: torch.Tensor,
    weights: tuple[torch.Tensor, torch.Tensor, torch.Tensor, float],
) -> torch.Tensor:
    """Return what the cache must hold for each group, before quantisation."""
    ape, norm_weight, freqs_cis, eps = weights
    offsets = torch.arange(1 - groups.is_old.shape[1], 1, device=state.device)
    new_tokens = (groups.token[:, None] + offsets).clamp(min=0)
    windows = torch.where(groups.is_old[..., None], state[groups.state_slots], kv_score[new_tokens])
    bias = reference.bias_as_stored(ape)
    pooled = reference.compress_windows(windows, groups.position, bias, norm_weight, freqs_cis, eps)
    return reference.as_cached(pooled)

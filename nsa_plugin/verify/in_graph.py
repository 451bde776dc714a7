"""Checks of the kernels that run inside a graph, made after it has been replayed."""

from __future__ import annotations

import torch

from nsa_plugin.reference import compress, select
from nsa_plugin.verify.report import Place, first_difference


def check_slots(
    place: Place,
    layer: int,
    page_table: torch.Tensor,
    page_size: int,
    token_indices: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    expected = select.gather_kv_slots(page_table, token_indices, page_size)
    if error := first_difference(place, f"layer {layer} kv_slots", expected, slots):
        raise error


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
) -> None:
    """Check a `compress_into_cache` step that overwrote none of the state which it read.

    The state must be exact, and the cache within one quantisation step. Rows are tokens.
    `weights` is (ape as loaded, norm weight, freqs_cis, eps). A graph's padding requests all
    share cache slot 0 and one ring, so what they wrote there is not checked. Nor is a row whose
    inputs are not finite, or any row that the plan does not name.
    """
    ape, norm_weight, freqs_cis, eps = weights
    ratio, head = len(ape), len(norm_weight)
    nth = torch.arange(8 if ratio == 4 else 128, device=state.device)
    length, packed, earlier, later = groups.view(torch.int32).long().unbind(1)
    if writes is None:
        token, from_state = torch.arange(len(groups), device=state.device), nth[-1] + 0 * length
        source, slot = token, packed
    else:
        token, from_state = packed & 0xFFFF, packed >> 16 & 0xFFFF
        source, slot = writes.view(torch.int32).long().unbind(1)

    kept = (slot >= 0) & ((slot[:, None] == slot[None, :]).sum(1) == 1)
    source, slot = source[kept], slot[kept]
    expected, actual = kv_score[source].to(state.dtype), state[slot]
    wrong = (expected != actual) & ~(expected.isnan() & actual.isnan())
    if error := first_difference(place, f"{name} state", expected, actual, wrong):
        error.row = int(source[error.row])
        raise error

    closed = ((length > 0) & (length % ratio == 0) & (out_loc[token] > 0)).nonzero()[:, 0]
    for rows in closed.split(32) if len(closed) else ():
        page = torch.where(nth < len(nth) - ratio, earlier[rows, None], later[rows, None])
        is_old = nth < from_state[rows, None]
        read = (page * ratio + nth % ratio) * is_old
        exists = length[rows, None] - len(nth) + nth >= 0
        lost = is_old & exists & torch.isin(read, slot)
        if error := first_difference(place, f"{name} state", read, read, lost):
            error.row = int(token[rows][error.row])
            error.note = "this slot was both read and written by a step that was called disjoint"
            raise error
        windows = torch.where(
            is_old[..., None],
            state[read].double(),
            kv_score[(token[rows, None] - nth.flip(0)) * ~is_old].double(),
        )
        pooled = compress.compress_windows(
            windows, length[rows] - 1, compress.bias_as_stored(ape), norm_weight, freqs_cis, eps
        )
        expected = compress.as_cached(pooled)
        actual, _ = compress.read_cache(cache, out_loc[token[rows]], head, page_size)
        wrong = expected.isfinite() & ~((expected - actual).abs() <= compress.cache_step(expected))
        if error := first_difference(place, f"{name} cache", expected, actual, wrong):
            error.row = int(token[rows][error.row])
            raise error

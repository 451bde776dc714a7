"""Check the KV slots that a graph made of each row's selected positions."""

from __future__ import annotations

import torch

from nsa_plugin.reference import select
from nsa_plugin.verify.comparison import Comparison, compare_large
from nsa_plugin.verify.report import Place


def check_slots(
    place: Place,
    layer: int,
    page_table: torch.Tensor,
    page_size: int,
    token_indices: torch.Tensor,
    slots: torch.Tensor,
) -> list[Comparison]:
    """Compare `slots` with what `gather_kv_slots` must give, without waiting for the device."""
    expected = select.gather_kv_slots(page_table, token_indices, page_size)
    return [compare_large(place, f"layer {layer} kv_slots", expected, slots, expected != slots)]

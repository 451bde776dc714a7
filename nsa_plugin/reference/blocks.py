"""Selection by blocks of 8 keys in plain torch. Nothing here waits for the device."""

from __future__ import annotations

import torch

from nsa_plugin.reference.select import gather_kv_slots


def block_maxima(scores: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Entries past a row's count are -inf here."""
    rows, width = scores.shape
    counts = (lengths.clamp(0, width) + 7) // 8
    maxima = scores.nan_to_num(nan=-torch.inf, neginf=-torch.inf).view(rows, width // 8, 8).amax(2)
    age = counts[:, None] - 1 - torch.arange(width // 8, device=scores.device)
    return maxima.masked_fill(age == 0, torch.inf).masked_fill(age < 0, -torch.inf), counts


def keys_of(blocks: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return the positions of the blocks' keys side by side, with -1 for those a row cannot see."""
    keys = (blocks.long()[:, :, None] * 8 + torch.arange(8, device=blocks.device)).flatten(1)
    return keys.where((keys >= 0) & (keys < lengths[:, None]), -1)


def gather_blocks(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    blocks: torch.Tensor,
    page_table: torch.Tensor,
    table_rows: torch.Tensor,
    page_size: int,
    places: torch.Tensor,
) -> torch.Tensor:
    keys = keys_of(blocks, lengths.clamp(max=scores.shape[1]))
    gather_kv_slots(
        page_table, keys[:, ::8] // 8, page_size // 8, table_rows=table_rows, out=places
    )
    return torch.nn.functional.pad(scores, (1, 0), value=-torch.inf).gather(1, keys + 1)

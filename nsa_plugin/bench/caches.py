"""Inside a worker: give a whole KV pool contents like those that one real prefill left in it.

A fill caches pages that no forward pass wrote. Zeros there would make every index score a tie, and
copies of one page would make the same few keys win.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_WORDS_AT_ONCE = 2**24
_MOST_DONORS = 256
_SCALE_BYTES = 4
_SIGN_BITS = {128: 0x80, 64: 0x88}
"""These are the sign bits in a byte of an index key, by the key's bytes: FP8, and then FP4."""


def spread(pool: Any, is_draft: bool) -> None:
    """Overwrite every buffer of the pool in which the model has written something.

    A draft may have no indexer, as V4's has none.
    """
    values = sum(map(spread_values, _buffers(pool, "kv_buffer", "v_buffer")))
    keys = sum(map(spread_index_keys, _buffers(pool, "index_k_with_scale_buffer")))
    # The keys of MiniMax and Qwen have no scales, and neither have their index keys.
    keys += sum(map(spread_values, _buffers(pool, "k_buffer", "qsa_compressed_k_buffer_pool")))
    if not (is_draft or (values and keys)):
        raise RuntimeError(
            f"bench found no KV and index keys to imitate in a {type(pool).__name__}: "
            "pass --real-prefills"
        )
    for name in ("compress_state_pools", "indexer_compress_state_pools"):
        for state in getattr(pool, name, ()):
            # At ratio 4, a page's first token needs the state of the four before it. SGLang does
            # not initialise that memory, but for the last row, which stands for "no token".
            if state is not None and state.ratio == 4:
                state.kv_score_buffer.kv_score[:-1].normal_()


def spread_values(buffer: torch.Tensor) -> bool:
    """Take each 4-byte word of each row from the same place in some written row.

    That needs no knowledge of the layout, and keeps each channel's distribution. Return whether
    any row was written.
    """
    words = buffer.view(len(buffer), -1).view(torch.int32)
    donors = _written_rows(words)
    for part in _parts(words) if len(donors) else ():
        part.copy_(donors.gather(0, torch.randint(len(donors), part.shape, device=part.device)))
    return len(donors) > 0


def spread_index_keys(pages: torch.Tensor) -> bool:
    """Make each page a copy of some written one, with a random sign for each channel of each key.

    A key must stay with its own scale. Otherwise a few keys would be twice as long as the rest,
    every row would select those, and attention would find them in L2. A page holds all of its keys
    and then all of their scales. Return whether any page was written.
    """
    page_bytes = pages.shape[1]
    key_bytes = next((n for n in _SIGN_BITS if page_bytes % (n + _SCALE_BYTES) == 0), None)
    if key_bytes is None:
        raise RuntimeError(
            f"bench does not know index pages of {page_bytes} bytes: pass --real-prefills"
        )
    donors = _written_rows(pages.view(torch.int32)).view(torch.uint8)
    for part in _parts(pages) if len(donors) else ():
        part.copy_(donors[torch.randint(len(donors), (len(part),), device=part.device)])
        keys = part[:, : page_bytes // (key_bytes + _SCALE_BYTES) * key_bytes]
        keys ^= keys.new_empty(keys.shape).random_() & _SIGN_BITS[key_bytes]
    return len(donors) > 0


def _written_rows(words: torch.Tensor) -> torch.Tensor:
    """Return a copy of some of the fullest rows. A pool starts as zeros."""
    fullness = torch.cat([part.count_nonzero(dim=1) for part in _parts(words)])
    counts, rows = fullness.topk(min(_MOST_DONORS, len(fullness)))
    return words[1:][rows[counts > 0.9 * counts[0]]]


def _parts(buffer: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Leave out the first row, to which a batch's padding writes."""
    return buffer[1:].split(max(1, _WORDS_AT_ONCE // buffer.shape[1]))


def _buffers(pool: Any, *names: str) -> list[torch.Tensor]:
    """Return each layer's buffers of these names once, though layers and pools may share them."""
    by_layer = (getattr(each, name, None) or () for each in _pools(pool) for name in names)
    found = (buffer for buffers in by_layer for buffer in buffers)
    return list({buffer.data_ptr(): buffer for buffer in found if len(buffer) > 1}.values())


def _pools(pool: Any) -> Iterator[Any]:
    """Yield a pool and those that it is made of."""
    from sglang.srt.mem_cache.memory_pool import KVCache

    yield pool
    for value in vars(pool).values():
        for each in value.values() if isinstance(value, dict) else [value]:
            if isinstance(each, KVCache):
                yield from _pools(each)

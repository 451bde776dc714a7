"""How each of SGLang's caches lays out a token: the one source of the kernels' sizes and offsets.

The references state these numbers again on purpose, so that a mistake here fails a test.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

FP8_DTYPES = (torch.uint8, torch.float8_e4m3fn)
"""An FP8 cache may be given as either type."""


@dataclass(frozen=True)
class CacheLayout:
    """A token's row holds its plain (NoPE) channels, any scales, and then its rotary channels.

    The plain channels are e4m3 or e2m1 where they have scales, and otherwise bf16. The rotary
    channels are always bf16.
    """

    nope_channels: int
    rope_channels: int
    group_channels: int = 0
    """So many plain channels share one scale. It is 0 in a cache that has no scales."""
    scale_bytes: int = 0
    """All of a token's scales take so many bytes, padding included."""
    scales_end_page: bool = False
    """The scales are not in the row: a page holds all its rows, and then all their scales."""
    is_fp4: bool = False
    """The plain channels are e2m1, two to a byte."""

    @cached_property
    def is_fp8(self) -> bool:
        return self.group_channels > 0 and not self.is_fp4

    @cached_property
    def channels(self) -> int:
        return self.nope_channels + self.rope_channels

    @cached_property
    def groups(self) -> int:
        """A token has so many scales."""
        return self.nope_channels // self.group_channels if self.group_channels else 0

    @cached_property
    def nope_bytes(self) -> int:
        """The plain channels take so many bytes. Any scales in the row start here."""
        if self.is_fp4:
            return self.nope_channels // 2
        return self.nope_channels * (1 if self.is_fp8 else 2)

    @cached_property
    def rope_offset(self) -> int:
        """The rotary channels start at this byte of the row."""
        return self.nope_bytes + (0 if self.scales_end_page else self.scale_bytes)

    @cached_property
    def row_bytes(self) -> int:
        """The rows of neighbouring tokens are so many bytes apart."""
        return self.rope_offset + 2 * self.rope_channels

    @cached_property
    def token_bytes(self) -> int:
        """A token takes so many bytes of the cache, its scales included."""
        return self.nope_bytes + self.scale_bytes + 2 * self.rope_channels

    def macros(self) -> dict[str, int]:
        """Return the layout as the macros that a CUDA kernel reads."""
        return {
            "NOPE_CHANNELS": self.nope_channels,
            "ROPE_CHANNELS": self.rope_channels,
            "GROUP_CHANNELS": self.group_channels,
            "SCALE_BYTES": self.scale_bytes,
            "SCALES_END_PAGE": self.scales_end_page,
            "NOPE_BYTES": self.nope_bytes,
            "ROPE_OFFSET": self.rope_offset,
            "ROW_BYTES": self.row_bytes,
        }


LATENT_BF16 = CacheLayout(nope_channels=512, rope_channels=64)
"""DeepSeek-V3.2's and GLM's KV cache has 576 bf16 values a token."""

LATENT_FP8 = CacheLayout(nope_channels=512, rope_channels=64, group_channels=128, scale_bytes=16)
"""Their FP8 KV cache has 656 bytes a token, with four float32 scales."""

LATENT_NOPE = CacheLayout(nope_channels=512, rope_channels=0)
"""GLM-5.3-Flash's KV cache has 512 bf16 values a token, and no rotary channels."""

V4_FP8 = CacheLayout(
    nope_channels=448, rope_channels=64, group_channels=64, scale_bytes=8, scales_end_page=True
)
"""DeepSeek-V4's KV caches have 584 bytes a token, with seven ue8m0 scales and a spare byte."""

INDEX_FP8 = CacheLayout(
    nope_channels=128, rope_channels=0, group_channels=128, scale_bytes=4, scales_end_page=True
)
"""The index cache of every model but V4.1 has 132 bytes a token, with one float32 scale.

A Hadamard transform has mixed its rotary channels into the others.
"""

INDEX_FP4 = CacheLayout(
    nope_channels=128,
    rope_channels=0,
    group_channels=32,
    scale_bytes=4,
    scales_end_page=True,
    is_fp4=True,
)
"""DeepSeek-V4.1's index cache has 68 bytes a token, with four ue8m0 scales."""

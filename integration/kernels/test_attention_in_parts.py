"""Deterministic attention for many heads, with the installed FlashMLA."""

import pytest
import torch

from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention
from nsa_plugin.serving.dsa.attention.parts import attend_in_parts
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.stock.flashmla import UnsplitAttention

pytestmark = pytest.mark.gpu
ROWS, SLOTS, TOP_K = 1100, 4096, 2048
LENGTHS = [0, 1, 100, 1024, 1025, 1500, 2047]
"""The first rows select so many slots. The others select 2,048."""


@pytest.mark.parametrize("scale", [0.02, 0.4], ids=["flat", "peaked"])
@pytest.mark.parametrize(("heads", "fp8"), [(32, False), (64, False), (64, True), (128, True)])
def test_right_and_the_same_bits_in_any_batch(heads, fp8, scale, arena, device):
    """Peaked scores would show a logarithm of another base, or other rounding of FP8 scales."""
    keys = arena.normal(SLOTS, 576).bfloat16().to(device)
    cache = attention.as_fp8_rows(*keys.split(512, 1)) if fp8 else keys
    q_nope, q_rope = arena.normal(ROWS, heads, 576).bfloat16().to(device).split(512, 2)
    slots = torch.stack([arena.permutation(SLOTS)[:TOP_K] for _ in range(ROWS)]).to(device)
    for row, length in enumerate(LENGTHS):
        slots[row, length:] = -1
    flashmla = UnsplitAttention(fp8, Gpu.of(device).sms)

    def attend(rows):
        return attend_in_parts(flashmla, q_nope[rows], q_rope[rows], cache, slots[rows], scale)

    whole, some = attend(slice(None)), [*range(9), ROWS - 1]
    rounding = {"key_dtype": torch.bfloat16, "scale_dtype": torch.bfloat16}
    inputs = (q_nope[some], q_rope[some], cache, slots[some], scale)
    expect_close("out", whole[some], attention.sparse_mla_attention(*inputs, **rounding), 6e-3)
    for rows in (slice(0, 1), slice(2, 7), slice(5, 22), slice(1030, 1070), slice(ROWS - 1, None)):
        assert torch.equal(attend(rows), whole[rows]), rows

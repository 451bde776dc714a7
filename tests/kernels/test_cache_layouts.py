"""The descriptions of the caches, against SGLang's sizes and the bytes that a reference writes."""

import pytest
import torch

from nsa_plugin.kernels.layouts import (
    INDEX_FP4,
    INDEX_FP8,
    LATENT_BF16,
    LATENT_FP8,
    LATENT_NOPE,
    V4_FP8,
)
from nsa_plugin.reference.attention import as_fp8_rows


@pytest.mark.parametrize(
    ("layout", "channels", "scales", "row_bytes", "token_bytes"),
    [
        (LATENT_BF16, 576, 0, 1152, 1152),
        (LATENT_FP8, 576, 4, 656, 656),
        (LATENT_NOPE, 512, 0, 1024, 1024),
        (V4_FP8, 512, 7, 576, 584),
        (INDEX_FP8, 128, 1, 128, 132),
        (INDEX_FP4, 128, 4, 64, 68),
    ],
)
def test_a_token_has_the_size_that_sglang_allocates(
    layout, channels, scales, row_bytes, token_bytes
):
    assert (layout.channels, layout.groups) == (channels, scales)
    assert (layout.row_bytes, layout.token_bytes) == (row_bytes, token_bytes)


def test_the_offsets_find_each_part_of_an_fp8_row():
    scales, rotary = torch.tensor([1.0, 2, 4, 8]), torch.arange(64).bfloat16()
    plain = (448 * scales).repeat_interleave(LATENT_FP8.group_channels).bfloat16()
    (row,) = as_fp8_rows(plain[None], rotary[None])
    parts = row.tensor_split([LATENT_FP8.nope_bytes, LATENT_FP8.rope_offset])
    assert parts[0].view(torch.float8_e4m3fn).float().tolist() == [448] * 512
    assert torch.equal(parts[1].view(torch.float32), scales)
    assert torch.equal(parts[2].view(torch.bfloat16), rotary)

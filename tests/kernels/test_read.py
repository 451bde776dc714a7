"""What the conformance cases of `read_kv` are too small to show."""

import torch

from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.reference import attention


def test_a_row_past_two_gibibytes_is_read(device):
    slot = 2**31 // 656 + 40
    cache = torch.empty(slot + 1, 656, dtype=torch.uint8, device=device)
    ones = torch.ones(1, 576, dtype=torch.bfloat16, device=device)
    cache[slot] = attention.as_fp8_rows(ones[:, :512], ones[:, 512:]).view(torch.uint8)
    slots = torch.tensor([slot], dtype=torch.int32, device=device)
    assert torch.equal(read_kv(cache, slots), ones)

"""Quantising divides by a group's largest value, which may be as small as bf16 allows."""

import pytest
import torch

from nsa_plugin import sparse_mla_attention, store_fp8_kv
from nsa_plugin.check.arena import expect_close, expect_equal, expect_within
from nsa_plugin.reference import attention as reference


@pytest.mark.parametrize("peak", [2.0**-126, 1e-37, 5e-36, 6e-36])
def test_a_group_of_zeros_and_one_tiny_value_is_kept(peak, arena):
    keys = arena.normal(1, 576).bfloat16()
    keys[0, :128], keys[0, 5] = 0, peak
    keys, slot = arena.input("keys", keys), arena.input("slots", [0], torch.int32)
    cache = arena.output("cache", 1, 656, dtype=torch.uint8)
    store_fp8_kv(keys[:, :512], keys[:, 512:], cache, slot)
    group = keys[0, :128].double()
    expect_within("the group", reference.read_kv(cache, slot)[0, :128], group, group / 16)
    rows = reference.as_fp8_rows(keys[:, :512], keys[:, 512:])
    expect_equal("the reference's codes", rows[:, :128], cache[:, :128])

    q = arena.input("q", arena.normal(1, 8, 576).bfloat16())
    result = sparse_mla_attention(q[..., :512], q[..., 512:], cache, slot[None], 0.1)
    expect_close("attention", result, keys[:, :512].double().expand(1, 8, -1), 0.04)

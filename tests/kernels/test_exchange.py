"""The two kernels that lay out a split attention's inputs."""

import pytest
import torch

from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.kernels.attention.read import read_kv
from nsa_plugin.reference import attention


@pytest.mark.parametrize(("rows", "ranks"), [(0, 2), (1, 4), (19, 2), (16, 8)])
def test_queries_are_packed_by_rank_and_head_with_zeros_past_the_end(rows, ranks, arena):
    q_nope = arena.normal(3, rows, 512).bfloat16().to(arena.device).transpose(0, 1)
    q_rope = arena.normal(rows, 3, 192).bfloat16().to(arena.device)[..., 128:]
    packed = pack_queries(q_nope, q_rope, ranks)
    assert packed.shape == (ranks, 3, -(-rows // ranks), 576)
    by_row = packed.transpose(1, 2).flatten(0, 1)
    assert torch.equal(by_row[:rows], torch.cat([q_nope, q_rope], 2))
    assert not by_row[rows:].any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("fp8", [False, True])
def test_rows_are_read_as_the_nearest_bf16(fp8, dtype, arena):
    cache = arena.normal(40, 576).bfloat16()
    cache = attention.as_fp8_rows(cache[:, :512], cache[:, 512:]) if fp8 else cache
    cache, slots = cache.to(arena.device), arena.permutation(40)[:11].to(arena.device, dtype)
    assert torch.equal(read_kv(cache, slots), attention.read_kv(cache, slots).float().bfloat16())
    assert read_kv(cache, slots[:0]).shape == (0, 576)


def test_a_row_past_two_gibibytes_is_read(device):
    slot = 2**31 // 656 + 40
    cache = torch.empty(slot + 1, 656, dtype=torch.uint8, device=device)
    ones = torch.ones(1, 576, dtype=torch.bfloat16, device=device)
    cache[slot] = attention.as_fp8_rows(ones[:, :512], ones[:, 512:]).view(torch.uint8)
    slots = torch.tensor([slot], dtype=torch.int32, device=device)
    assert torch.equal(read_kv(cache, slots), ones)

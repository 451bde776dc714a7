"""Strides that torch allows and a launcher might not: past 32 bits, and along an axis of one."""

import json
from pathlib import Path

import pytest
import torch

from nsa_plugin import masked_attention, store_fp8_kv
from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.cases.masked import Prefill, Request
from nsa_plugin.kernels.common import cuda
from nsa_plugin.reference import attention as reference
from tests.processes import python


@pytest.mark.slow
def test_a_stride_past_32_bits_is_passed_in_64():
    """The interpreter takes any integer, so this asks the compiler."""
    result = python(Path(__file__).with_name("compile_wide_strides.py"))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "_store_kernel": {"nope_stride": "i64", "rope_stride": "i64"},
        "_portable_sparse_kernel": {"slots_stride": "i64"},
        "_portable_topk_kernel": dict.fromkeys(
            ("scores_stride", "table_stride", "out_stride"), "i64"
        ),
    }


@pytest.mark.gpu
def test_tokens_far_apart_are_stored_after_a_usual_call(arena):
    keys, slots = arena.normal(2, 576).bfloat16().cuda(), arena.input("slots", [1, 0])
    far = torch.empty_strided((2, 576), (2**32, 1), dtype=keys.dtype, device="cuda").copy_(keys)
    for tokens in (keys, far):
        cache = arena.output("cache", 2, 656, dtype=torch.uint8)
        store_fp8_kv(tokens[:, :512], tokens[:, 512:], cache, slots)
        expect_close("rows", reference.read_kv(cache, slots), keys.double(), 0.04)


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((150, 1, 192), (192, 1, 1), [384, 384]),
        ((1, 2, 192), (3, 200, 1), [400, 384]),
        ((5, 2, 192), (192, 960, 1), [1920, 384]),
    ],
)
def test_the_tma_gets_aligned_strides(shape, strides, expected, monkeypatch):
    monkeypatch.setattr(cuda, "_bind_context", lambda device: None)
    monkeypatch.setattr(cuda.driver, "cuTensorMapEncodeTiled", lambda *given: (0, given[4]))
    tensor = torch.empty_strided(shape, strides, dtype=torch.bfloat16)
    assert [int(stride) for stride in cuda.tile_map(tensor, 128)] == expected


def test_masked_attention_takes_any_stride_along_an_axis_of_one(arena):
    q, k, v, *rest = Prefill([Request(1, 150)], 32, heads=1).inputs(arena, (192, 128))
    q = q.as_strided(q.shape, (3, 1, 1))
    k, v = (tensor.as_strided(tensor.shape, (tensor.stride(0), 1, 1)) for tensor in (k, v))
    inputs = (q, k, v, *rest, 0.1)
    expect_close("out", masked_attention(*inputs), reference.masked_attention(*inputs), 7e-3)

"""In any dtype, strides, offset or aliasing, an op is right, or refuses and changes nothing."""

import contextlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nsa_plugin import Mode, build_metadata, copy_metadata, store_fp8_kv, verify_metadata
from nsa_plugin.reference import attention
from nsa_plugin.testing.arena import Arena, expect_close
from nsa_plugin.testing.cases.metadata import Batch
from tests.kernels.calls import CALLS, as_tuple

WIDER = {torch.int32: torch.int64, torch.bfloat16: torch.float32, torch.float32: torch.float64}


def laid_out(tensor, data):
    """Return the same values somewhere else, in a layout that hypothesis draws."""
    kind = data.draw(st.sampled_from(["offset", "padded", "permuted", "spaced", "wider"]))
    if kind == "wider":
        return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=True)
    shape, order = list(tensor.shape), list(range(tensor.ndim))
    if kind == "padded":
        shape[-1] += data.draw(st.sampled_from([1, 2, 8]))
    elif kind == "spaced":
        shape[-1] *= 2
    elif kind == "permuted":
        order = data.draw(st.permutations(order))
    offset = data.draw(st.sampled_from([1, 2, 8, 16] if kind == "offset" else [0]))
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    whole = tensor.new_zeros(torch.Size(shape).numel() + offset).as_strided(shape, strides, offset)
    return whole[..., :: 1 + (kind == "spaced")][..., : tensor.shape[-1]].copy_(tensor)


def with_one_laid_out(arguments, data):
    tensors = [index for index, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
    chosen = data.draw(st.sampled_from(tensors))
    return [
        laid_out(value, data) if index == chosen else value for index, value in enumerate(arguments)
    ]


@contextlib.contextmanager
def or_a_clean_refusal(*written):
    before = [tensor.clone() for tensor in written]
    try:
        yield
    except ValueError as error:
        assert " must " in str(error) or "shares memory" in str(error)
        torch.testing.assert_close(list(written), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CALLS)
@given(data=st.data())
def test_any_layout_of_an_input(name, device, data):
    call = CALLS[name](arena := Arena(device))
    with or_a_clean_refusal():
        call.judge(call.op(*with_one_laid_out(call.arguments, data)))
    arena.check()


@pytest.mark.parametrize("name", [name for name in CALLS if "softmax" not in name])
@given(data=st.data())
def test_any_layout_of_out_and_any_overlap_with_an_input(name, device, data):
    call = CALLS[name](Arena(device))
    arguments, outs = list(call.arguments), list(as_tuple(call.op(*call.arguments)))
    if data.draw(st.booleans()):
        outs = with_one_laid_out(outs, data)
    else:
        tensors = [
            index for index, value in enumerate(arguments) if isinstance(value, torch.Tensor)
        ]
        index, out = data.draw(st.sampled_from(tensors)), outs[0]
        shared = out.new_zeros(out.nbytes + arguments[index].nbytes + 32, dtype=torch.uint8)
        start = data.draw(st.sampled_from([0, 16]))
        outs[0] = shared[start : start + out.nbytes].view(out.dtype).view_as(out)
        own = shared[: arguments[index].nbytes].view(arguments[index].dtype)
        arguments[index] = own.view_as(arguments[index]).copy_(arguments[index])
    with or_a_clean_refusal(*outs):
        call.judge(call.op(*arguments, out=tuple(outs) if len(outs) > 1 else outs[0]))


@given(data=st.data(), mode=st.sampled_from(Mode))
def test_any_layout_of_a_batch_or_of_its_metadata(device, data, mode):
    arena, batch = Arena(device), Batch(mode, [62, 130, 5], 2, width=200, backends=2)
    (built, copied), inputs = batch.outputs(arena), batch.inputs(arena)
    field = data.draw(st.sampled_from(list(built.buffers())))
    copied = replace(copied, **{field: laid_out(getattr(copied, field), data)})
    with or_a_clean_refusal(*copied.buffers().values()):
        build_metadata(built, *with_one_laid_out(inputs, data))
        verify_metadata(built, *inputs)
        copy_metadata(built, copied)
        verify_metadata(copied, *inputs)
    arena.check()


@given(data=st.data())
def test_any_layout_of_what_is_stored(device, data):
    keys = Arena(device).normal(3, 576).bfloat16().to(device)
    cache, slots = keys.new_zeros(5, 656, dtype=torch.uint8), torch.tensor([4, 0, 2], device=device)
    arguments = with_one_laid_out([keys[:, :512], keys[:, 512:], cache, slots.int()], data)
    with or_a_clean_refusal(arguments[2]):
        store_fp8_kv(*arguments)
        expect_close("rows", attention.read_kv(arguments[2], slots), keys.double(), 0.04)

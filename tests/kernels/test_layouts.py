"""In any dtype, strides, offset or aliasing, an op is right, or refuses and changes nothing.

It may not refuse the layouts in `REQUIRED`, nor a contiguous tensor that starts on 16 bytes.
"""

import contextlib
import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nsa_plugin import Mode, build_metadata, copy_metadata, store_fp8_kv, verify_metadata
from nsa_plugin.check.arena import Arena, expect_close
from nsa_plugin.check.cases.metadata import Batch
from nsa_plugin.reference import attention
from tests.kernels.calls import CALLS, as_tuple

WIDER = {torch.int32: torch.int64, torch.bfloat16: torch.float32, torch.float32: torch.float64}


def copied(tensor, order=None, padding=0, spacing=1, offset=0):
    """Return the same values in new memory, with the axes stored in `order`."""
    shape = [*tensor.shape[:-1], tensor.shape[-1] * spacing + padding]
    strides = torch.empty_permuted(shape, order or [*range(tensor.ndim)], device="meta").stride()
    whole = tensor.new_zeros(torch.Size(shape).numel() + offset).as_strided(shape, strides, offset)
    return whole[..., ::spacing][..., : tensor.shape[-1]].copy_(tensor)


def widened(tensor):
    return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=True)


def laid_out(tensor, data):
    """Return the same values somewhere else, in a layout that hypothesis draws."""
    kind = data.draw(st.sampled_from(["offset", "padding", "order", "spacing", "wider"]))
    if kind == "wider":
        return widened(tensor)
    values = {
        "offset": st.sampled_from([1, 2, 8, 16]),
        "padding": st.sampled_from([1, 2, 8]),
        "order": st.permutations(range(tensor.ndim)),
        "spacing": st.just(2),
    }
    return copied(tensor, **{kind: data.draw(values[kind])})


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


LAYOUTS = {
    "padded rows": partial(copied, padding=8),
    "odd rows": partial(copied, padding=1, offset=1),
    "heads first": partial(copied, order=(1, 0, 2)),
    "wider": widened,
}
REQUIRED = [
    ("softmax", "odd rows", "x"),
    ("log_softmax", "odd rows", "x"),
    ("softmax_and_logsoftmax", "odd rows", "x"),
    ("gather_kv_slots", "wider", "token_indices"),
    ("gather_kv_slots", "odd rows", "page_table token_indices"),
    ("gather_kv_pages", "odd rows", "indices"),
    ("gather_kv_pages", "wider", "seq_lens indices offsets"),
    ("select_topk", "odd rows", "scores"),
    ("fp4_index_scores", "odd rows", "weights page_table"),
    ("fp4_index_scores", "heads first", "q"),
    ("fp4_index_scores", "wider", "weights"),
    ("sparse_mla_attention", "padded rows", "q_nope q_rope"),
    ("sparse_mla_attention", "heads first", "q_nope q_rope"),
    ("sparse_mla_attention", "odd rows", "slots"),
    ("masked_attention", "odd rows", "indices"),
    ("masked_attention", "padded rows", "q k v"),
    ("masked_attention", "heads first", "q k v"),
]
"""Each row is an op, a layout, and the arguments that it must take in that layout."""


@pytest.mark.parametrize(("name", "layout", "parameters"), REQUIRED)
def test_a_required_layout_is_accepted(name, layout, parameters, arena):
    call = CALLS[name](arena)
    arguments = inspect.signature(call.op).bind(*call.arguments).arguments
    for parameter in parameters.split():
        arguments[parameter] = LAYOUTS[layout](arguments[parameter])
    call.judge(call.op(**arguments))


@pytest.mark.parametrize("name", CALLS)
def test_aligned_slices_of_larger_tensors_are_accepted(name, arena):
    call = CALLS[name](arena)
    arguments = [
        copied(value, offset=16 // value.itemsize) if isinstance(value, torch.Tensor) else value
        for value in call.arguments
    ]
    options = {}
    if call.takes_out:
        results = as_tuple(call.op(*call.arguments))
        outs = tuple(copied(out, offset=16 // out.itemsize).zero_() for out in results)
        options["out"] = outs if len(outs) > 1 else outs[0]
    call.judge(call.op(*arguments, **options))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_strided_tokens_are_stored_at_slots_of_either_dtype(dtype, arena):
    keys = copied(arena.normal(3, 576).bfloat16().to(arena.device), padding=8)
    cache, slots = keys.new_zeros(5, 656, dtype=torch.uint8), arena.input("slots", [4, 0, 2], dtype)
    store_fp8_kv(keys[:, :512], keys[:, 512:], cache, slots)
    expect_close("rows", attention.read_kv(cache, slots), keys.double(), 0.04)


def test_metadata_takes_a_strided_pool_and_slices_of_larger_buffers(arena):
    batch = Batch(Mode.TARGET_VERIFY, [62, 130, 5], 2, width=200, backends=2)
    lengths, requests, pool, *rest = inputs = batch.inputs(arena)
    built, copy = (
        replace(out, **{name: copied(buffer, offset=4) for name, buffer in out.buffers().items()})
        for out in batch.outputs(arena)
    )
    build_metadata(built, lengths.int(), requests.long(), copied(pool, padding=1), *rest)
    copy_metadata(built, copy)
    verify_metadata([built, copy], *inputs)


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
    (built, copy), inputs = batch.outputs(arena), batch.inputs(arena)
    field = data.draw(st.sampled_from(list(built.buffers())))
    copy = replace(copy, **{field: laid_out(getattr(copy, field), data)})
    with or_a_clean_refusal(*copy.buffers().values()):
        build_metadata(built, *with_one_laid_out(inputs, data))
        verify_metadata(built, *inputs)
        copy_metadata(built, copy)
        verify_metadata(copy, *inputs)
    arena.check()


@given(data=st.data())
def test_any_layout_of_what_is_stored(device, data):
    keys = Arena(device).normal(3, 576).bfloat16().to(device)
    cache, slots = keys.new_zeros(5, 656, dtype=torch.uint8), torch.tensor([4, 0, 2], device=device)
    arguments = with_one_laid_out([keys[:, :512], keys[:, 512:], cache, slots.int()], data)
    with or_a_clean_refusal(arguments[2]):
        store_fp8_kv(*arguments)
        expect_close("rows", attention.read_kv(arguments[2], slots), keys.double(), 0.04)

"""An op refuses to write over any of its other tensors, and then changes nothing."""

import inspect

import pytest
import torch

from nsa_plugin.check.arena import Arena
from nsa_plugin.kernels.registry import OPS

WRITTEN = {
    "sparse_mla_attention": ("out",),
    "masked_attention": ("out",),
    "fp4_index_scores": ("out",),
    "block_sparse_attention": ("gathered", "out"),
    "invariant_attention": ("out",),
    "select_blocks": ("out",),
    "select_pooled_blocks": ("out",),
    "merge_parts": ("out",),
    "store_fp8_kv": ("kv_cache",),
    "store_index_keys": ("cache",),
    "compress_attention": ("state", "out"),
    "compress_into_cache": ("state", "cache", "mailbox"),
}


class Called(Exception):
    """This stops a conformance case at its call of the op, and carries the arguments."""


def arguments_of_a_case(name, device):
    """Return the arguments of the first call that has work, and gives every written tensor."""
    kernel = OPS[name].kernel()

    def record(*args, **named):
        arguments = inspect.signature(kernel).bind(*args, **named).arguments
        if name == "compress_into_cache":
            arguments.setdefault("mailbox", torch.zeros(512, dtype=torch.int32, device=device))
        tensors = tensors_of(arguments)
        if set(WRITTEN[name]) <= set(tensors) and all(map(torch.numel, tensors.values())):
            raise Called(arguments)
        return kernel(*args, **named)

    with pytest.raises(Called) as called:
        for case in OPS[name].cases():
            case.body(record, Arena(device))
    return called.value.args[0]


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def placed_in(memory, tensor):
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "written"), [(name, written) for name in WRITTEN for written in WRITTEN[name]]
)
def test_a_written_tensor_may_not_lie_over_another(name, written, device):
    arguments = arguments_of_a_case(name, device)
    others = tensors_of(arguments)
    output = others.pop(written)
    for other, tensor in others.items():
        memory = torch.zeros(max(output.nbytes, tensor.nbytes), dtype=torch.uint8, device=device)
        aliased = {written: placed_in(memory, output), other: placed_in(memory, tensor)}
        before = memory.clone()
        message = f"{written} shares memory with {other}|{other} shares memory with {written}"
        with pytest.raises(ValueError, match=message):
            OPS[name].kernel()(**arguments | aliased)
        assert torch.equal(memory, before)

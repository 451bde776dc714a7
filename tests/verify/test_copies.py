"""The copies that a graph keeps for the verifier."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nsa_plugin.verify.copies import Copier


class Writes(TorchDispatchMode):
    """Counts the calls that would be launches: all but views and allocations."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and "empty" not in op.__name__
        return op(*args, **kwargs or {})


def sampled(arena, rows=8):
    """Every second row of tensors that are laid out as a server's are."""
    values = arena.normal(rows, 3, 24).to(arena.device)
    by_head = values.bfloat16().transpose(0, 1).contiguous().transpose(0, 1)
    positions = torch.arange(rows, device=arena.device) << 33
    tensors = [by_head, values.bfloat16()[..., 16:], values.view(torch.uint8)]
    tensors += [values[:, 0], positions, arena.permutation(rows).to(arena.device)]
    return [tensor[::2] for tensor in tensors]


def assert_holds(copies, tensors):
    for copy, tensor in zip(copies, tensors, strict=True):
        torch.testing.assert_close(copy.read(), tensor, rtol=0, atol=0)


def test_tensors_of_any_type_take_one_launch_for_each_leading_shape(arena):
    tensors = sampled(arena)
    expected = [tensor.clone() for tensor in tensors]
    with Writes() as writes:
        copies = Copier().copy("op", tensors)
    assert writes.count == 2
    for tensor in tensors:
        tensor.zero_()
    assert_holds(copies, expected)


def test_rows_that_are_not_whole_words_and_empty_tensors_are_kept_too(arena):
    halves = arena.normal(5, 6).bfloat16().to(arena.device)
    tensors = [halves[:, 1:3], halves[:, :3], halves[:, 0], halves.T, halves > 0, halves[:0]]
    assert_holds(Copier().copy("op", tensors), tensors)


def test_a_smaller_graph_reuses_its_owners_memory_and_no_one_elses(arena):
    copier, small, others = Copier(), sampled(arena, 2), sampled(arena)
    large = copier.copy("op", sampled(arena))
    own, other = copier.copy("op", small), copier.copy("another op", others)
    assert own[0].columns.data_ptr() == large[0].columns.data_ptr()
    assert_holds(own, small)
    assert_holds(other, others)

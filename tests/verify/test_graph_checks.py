"""The checks of slots and of the compressor: they never wait, stay small, and find each fault."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nsa_plugin import VerificationError, gather_kv_slots, plan_compress
from nsa_plugin.check.cases.compress import cache_shape, paged_plan, random_weights
from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.reference.compress import bias_as_loaded
from nsa_plugin.verify import compress
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.compress import check_compress
from nsa_plugin.verify.report import Place
from nsa_plugin.verify.slots import check_slots

PLACE = Place("decode", 4)
MIB = 2**20
STEPS = [(4, 128, 1), (4, 512, 4), (128, 512, 1), (128, 512, 4)]
"""The ratio, the head size and each request's new tokens. One new token is a decode step."""


class Watch(TorchDispatchMode):
    """Notes the operators that run, and the most memory that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.operators, self.peak, self._results = set(), 0, []

    def held(self):
        tensors = [tensor for result in self._results if (tensor := result()) is not None]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator.overloadpacket.__name__)
        if not operator.is_view and not operator._schema.is_mutable:
            self._results += map(weakref.ref, tree_leaves(result))
        self.peak = max(self.peak, self.held())
        return result


def slots_arguments(arena):
    table = arena.permutation(12).view(3, 4).to(arena.device)
    positions = (arena.permutation(300)[:15].view(3, 5) - 5).to(arena.device)
    return PLACE, 7, table, 64, positions, gather_kv_slots(table, positions)


def compressed(arena, ratio, head, new, lengths):
    """Run a step in which token t writes to cache slot t + 1. A length of 0 is a padding row."""
    ring, tokens = 16 if ratio == 4 else 256, len(lengths) * new
    ape, gain, freqs = random_weights(arena, ratio, head, 300)
    state, kv_score = (
        arena.normal(rows, 2 * ape.shape[1]).to(arena.device)
        for rows in (len(lengths) * ring, tokens)
    )
    lengths = arena.input("lengths", lengths)
    bases = torch.arange(len(lengths)).to(lengths) * ring
    plan = plan_compress(lengths, new, bases, ratio, ring_size=ring)
    groups, writes = paged_plan(plan, decode=new == 1)
    *shape, page_size = cache_shape(ratio, head, tokens + 1)
    cache, out_loc = groups.new_zeros(shape), torch.arange(1, tokens + 1).to(lengths)
    weights = (bias_as_loaded(ape), gain, freqs)
    operands = (kv_score, state, groups, writes, *weights, out_loc, cache)
    compress_into_cache(*operands, ratio=ratio, page_size=page_size, disjoint=True)

    def cached_row(token):
        page, nth = divmod(token + 1, page_size)
        return cache[page, nth * (128 if head == 128 else 576) :][:128]

    fixed = (PLACE, "layer 1", state, cache, page_size, (*weights, 1e-6))
    return SimpleNamespace(
        arguments=(*fixed, kv_score, out_loc, groups, writes),
        state_row=lambda request, position: state[request * ring + position % ring],
        cached_row=cached_row,
    )


def report(check, arguments, tensor):
    """Spoil a tensor during the check, and mend it before the verdict is read."""
    right = tensor.clone()
    tensor.fill_(100)
    comparisons = check(*arguments)
    tensor.copy_(right)
    try:
        confirm(comparisons)
    except VerificationError as error:
        return error
    return None


def run_without_data(check, arguments):
    """A meta tensor has no values, so any operator that shows one to the host raises an error."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    with Watch() as watch:
        comparisons = check(*arguments)
    # These two run on meta tensors, but on a GPU one sizes a temporary and one copies host data.
    assert not watch.operators & {"isin", "lift_fresh"}
    assert comparisons and all(each.differs.is_meta for each in comparisons)
    return watch.peak, watch.held()


def test_each_wrong_slot_is_named(arena):
    arguments = slots_arguments(arena)
    slots = arguments[-1]
    confirm(check_slots(*arguments))
    for row in range(3):
        for column in range(5):
            error = report(check_slots, arguments, slots[row, column])
            assert (error.field, error.row, error.column) == ("layer 7 kv_slots", row, column)
            assert (error.expected, error.actual, error.count) == (slots[row, column], 100, 1)
    error = report(check_slots, arguments, slots[1:, 2:])
    assert (error.row, error.column, error.count) == (1, 2, 6)


@pytest.mark.parametrize(("ratio", "head", "new"), STEPS)
def test_each_wrong_row_of_a_step_is_named_by_its_token(ratio, head, new, arena):
    lengths = [ratio, 201, 256, 129, 0]
    step = compressed(arena, ratio, head, new, lengths)
    confirm(check_compress(*step.arguments))
    positions = [(r, p) for r, n in enumerate(lengths[:-1]) for p in range(n - new, n)]
    for token, (request, position) in enumerate(positions):
        error = report(check_compress, step.arguments, step.state_row(request, position)[9])
        assert (error.field, error.row, error.column, error.count) == ("layer 1 state", token, 9, 1)
        error = report(check_compress, step.arguments, step.cached_row(token))
        if (position + 1) % ratio:
            assert error is None
        else:
            assert (error.field, error.row) == ("layer 1 cache", token)


@pytest.mark.parametrize(
    ("limit", "checked"), [(3, [1, 4, 7]), (5, [1, 2, 4, 6, 7]), (7, [1, 2, 4, 6, 7])]
)
def test_past_the_limit_the_checked_groups_span_the_batch(limit, checked, arena, monkeypatch):
    monkeypatch.setitem(compress.MAX_GROUPS, 4, limit)
    step = compressed(arena, 4, 128, 1, [9, 8, 4, 7, 12, 1, 20, 16, 3])
    errors = [report(check_compress, step.arguments, step.cached_row(token)) for token in range(9)]
    assert [error.row for error in errors if error] == checked


def test_a_step_in_which_no_group_closes_passes(arena, monkeypatch):
    monkeypatch.setitem(compress.MAX_GROUPS, 4, 2)
    *inputs, groups, _ = compressed(arena, 4, 128, 1, [9, 7, 1]).arguments
    for plan in (groups, groups[:0]):
        assert not any(each.differs for each in check_compress(*inputs, plan))


def test_the_check_of_slots_reads_nothing_back_and_keeps_no_copy():
    table, positions = (torch.empty(1536, 2048, dtype=torch.int32, device="meta") for _ in "ab")
    _, held = run_without_data(check_slots, (PLACE, 7, table, 64, positions, positions))
    assert 0 < held < 100


@pytest.mark.parametrize(("ratio", "head", "new"), STEPS)
def test_the_check_of_a_large_step_reads_nothing_back_and_stays_small(ratio, head, new):
    rows, width = 1536, head * (2 if ratio == 4 else 1)
    with torch.device("meta"):
        freqs = torch.empty(4096, 32, dtype=torch.complex64)
        weights = (torch.empty(ratio, width), torch.empty(head), freqs, 1e-6)
        state, kv_score = torch.empty(2**20, 2 * width), torch.empty(rows, 2 * width)
        *shape, page_size = cache_shape(ratio, head, 2**20)
        cache, out_loc = torch.empty(shape).byte(), torch.empty(rows).long()
        groups, writes = torch.empty(rows, 16).byte(), torch.empty(rows, 8).byte()
    step = (kv_score, out_loc, groups, None if new == 1 else writes)
    arguments = (PLACE, "layer 1", state, cache, page_size, weights, *step)
    peak, held = run_without_data(check_compress, arguments)
    assert MIB < peak < 128 * MIB and 0 < held < 1000


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "head", "new"), STEPS)
def test_neither_check_waits_for_the_gpu(ratio, head, new, arena):
    step, slots = compressed(arena, ratio, head, new, [256, 201] * 150), slots_arguments(arena)
    confirm(check_compress(*step.arguments) + check_slots(*slots))
    torch.cuda.set_sync_debug_mode("error")
    try:
        comparisons = check_compress(*step.arguments) + check_slots(*slots)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not any(each.differs for each in comparisons)

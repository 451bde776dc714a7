"""What block selection's conformance cases leave out: errors, slices, graphs and largest sizes."""

from dataclasses import replace

import pytest
import torch

from nsa_plugin.check.arena import expect_equal
from nsa_plugin.check.cases.block_selection import BATCHES, POOLED_BATCHES, Batch
from nsa_plugin.kernels.block_sparse import selection, selection_hopper, selection_inputs
from nsa_plugin.reference import block_selection as reference

NAN, INF, FP8 = torch.nan, torch.inf, torch.float8_e4m3fn
RULES = {"blocks": BATCHES["a prefill"], "pooled blocks": POOLED_BATCHES["a prefill"]}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def batch_of(rule, requests, **changes):
    return replace(rule, requests=requests, on_gpu=(), **changes)


def expect_selection(rule, blocks, named):
    expect_equal("the blocks", blocks, getattr(reference, rule.op)(**named))


def test_the_reference_follows_minimaxs_rule():
    keys = torch.zeros(6, 128, 1, 128)
    keys[:, :, 0, 0] = torch.tensor([-9, 1, 2, -5, 3, -9])[:, None]
    keys[1, 7, 0, 0], keys[3, 9, 0, 0], keys[4, 0, 0, 0] = 3, 4, NAN
    batch = (torch.ones(1, 1, 128), keys.flatten(0, 1), torch.arange(6)[None], None)
    found = reference.select_blocks(*batch, torch.tensor([641]), 4, page_size=128, first_blocks=1)
    assert found.tolist() == [[[0, 1, 3, 5]]]


def test_the_reference_follows_qwens_rule():
    keys = torch.zeros(8, 1, 128)
    keys[:5, 0, :4] = torch.tensor([[3, 0, 0, 0], [2, 2, -9, 0], [1] * 4, [0, 0, 0, 4], [9] * 4])
    batch = (torch.eye(128)[None, :4], keys, torch.tensor([[0]]), None, torch.tensor([19]))
    assert reference.select_pooled_blocks(*batch, 2, page_size=32).tolist() == [[[1, 2, 4]]]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([0, 2, 3], 0),
        ([3, 2, 0], 0),
        ([0, 1, 3], 0.5),
        ([0, 1, 2], INF),
        ([0, 3, 3], INF),
        ([0, 3, -1], INF),
        ([0, 3, 4], INF),
        ([0, 3, 99], INF),
    ],
)
def test_a_shortfall_tells_a_near_miss_from_a_malformed_selection(blocks, expected):
    scores = torch.tensor([[[5, 1.5, 2, INF, NAN]]])
    assert reference.shortfall(scores, torch.tensor([[blocks]])).item() == expected


@pytest.mark.parametrize(
    ("rule", "name", "change", "message"),
    [
        ("blocks", "q", lambda q: q.float(), "q must be torch.bfloat16"),
        ("blocks", "q", lambda q: q[..., :64], "q must have shape"),
        ("blocks", "q", lambda q: q.expand(-1, 17, -1), "the heads of q"),
        ("blocks", "q", lambda q: q.new_zeros(4, 1, 132)[..., :128], "q must have rows aligned"),
        ("blocks", "keys", lambda keys: keys.half(), "keys must be"),
        ("blocks", "keys", lambda keys: keys[:0], "the slots of keys"),
        ("blocks", "keys", lambda keys: keys.expand(-1, 2, -1), "keys must have shape"),
        ("blocks", "page_size", lambda _: 64, "page_size must be a multiple of 128"),
        ("blocks", "page_table", lambda table: table[:1], "page_table must have shape"),
        ("blocks", "page_table", lambda t: t.new_zeros(2, 2**14 + 1), "the tokens in a row"),
        ("blocks", "cu_rows", lambda bounds: bounds[1:], "cu_rows must have shape"),
        ("blocks", "positions", lambda positions: positions[1:], "positions must have shape"),
        ("blocks", "k", lambda _: 2049, "k must be"),
        ("blocks", "last_blocks", lambda _: 0, "last_blocks must be an integer from 1"),
        ("blocks", "first_blocks", lambda _: 16, "first_blocks must be an integer from 0 to 15"),
        ("blocks", "out", lambda out: out[..., 1:], "out must have shape"),
        ("blocks", "out", lambda out: out[:, :1].expand(-1, 4, -1), "out has overlapping rows"),
        ("pooled blocks", "q", lambda q: q[:, :3], "q must have shape"),
        ("pooled blocks", "keys", lambda keys: keys.to(FP8), "keys must be torch.bfloat16"),
        ("pooled blocks", "block_size", lambda _: 2, "block_size must be"),
        ("pooled blocks", "page_size", lambda _: 16, "page_size must be a multiple of 32"),
        ("pooled blocks", "out", lambda out: out[..., :512], "out must have shape"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(rule, name, change, message, arena):
    batch = batch_of(RULES[rule], [(2, 9), (2, 300)], any_positions=True)
    out = arena.output("out", 1, 4, batch.k + batch.pooled)
    named, before = batch.inputs(arena) | {"out": out}, out.clone()
    with pytest.raises(ValueError, match=message):
        getattr(selection, batch.op)(**named | {name: change(named[name])})
    assert torch.equal(out, before)


@each_rule
@pytest.mark.parametrize("equal_rows", [False, True])
def test_slices_may_end_within_a_request(rule, equal_rows, arena, monkeypatch):
    monkeypatch.setattr(selection_inputs.Selecting, "slice_rows", lambda *_: 2)
    named = batch_of(rule, [(3, 700), (3, 500)], k=3, equal_rows=equal_rows).inputs(arena)
    expect_selection(rule, getattr(selection, rule.op)(**named), named)


@each_rule
def test_lengths_and_table_rows_beyond_the_table(rule, arena):
    named = batch_of(rule, [(1, 500)] * 4, k=3).inputs(arena)
    named["seq_lens"] = arena.input("lengths", [2**40, -(2**40), 500, 2**31])
    named["table_rows"] = arena.input("rows", [1, 0, 2**32, -1])
    expect_selection(rule, getattr(selection, rule.op)(**named), named)


@each_rule
def test_bounds_that_do_not_ascend_keep_the_kernels_within_their_tensors(rule, arena):
    named = batch_of(rule, [(1, 700)] * 4, k=3).inputs(arena)
    named["cu_rows"] = arena.input("bounds", [3, -7, 2**31 - 1, 1, 4], torch.int32)
    out = arena.output("out", 1, 4, 3 + rule.pooled)
    getattr(selection, rule.op)(**named, out=out)
    assert out.min() >= -1 and out.max() < 1000


@pytest.mark.parametrize("value", [1, 2, 3, 7, 128, 132, 264, 65_535, 2**20 - 1, 2**20])
def test_a_product_stands_for_a_division(value):
    divisor = selection_hopper._divisor(value)
    last_multiple = (2**31 - 1) // value * value
    for dividend in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
        assert dividend * (divisor.multiplier % 2**32) >> divisor.shift == dividend // value


@pytest.mark.gpu
@each_rule
@pytest.mark.parametrize("rows", [1, 4])
def test_a_graph_follows_the_lengths_of_each_replay(rule, rows, arena, captured):
    named = batch_of(rule, [(rows, 40_000)] * 4, equal_rows=True).inputs(arena)
    lengths = named["seq_lens"] = torch.ones_like(named["seq_lens"])
    op = getattr(selection, rule.op)
    out = op(**named)
    graph = captured(lambda: op(**named, out=out))
    for live in ([40_000, 39_000, 35_001, 9000], [3000, 1, 1, 1], [100, 40_000, 2600, 0]):
        lengths.copy_(torch.tensor(live))
        graph.replay()
        expect_selection(rule, out, named)


def repeated_pages(rule, rows, tokens, arena):
    """Return one long request, whose table repeats some pages."""
    named = batch_of(rule, [(rows, 2**15)], equal_rows=True).inputs(arena)
    pages = 2**15 // rule.page_size
    order = torch.randint(pages, (tokens // rule.page_size,), generator=arena.random)
    table = named["page_table"][:, order.cuda()]
    return named | {"page_table": table, "seq_lens": arena.input("length", [tokens])}


@pytest.mark.gpu
@each_rule
@pytest.mark.parametrize(("rows", "tokens"), [(2, 2**21), (8200, 2**20)])
def test_the_longest_rows_are_right_and_keep_to_the_stated_memory(rule, rows, tokens, arena):
    named = repeated_pages(rule, rows, tokens, arena)
    out = arena.output("out", 1, rows, rule.k + rule.pooled)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    getattr(selection, rule.op)(**named, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256 * 2**20
    sample = torch.arange(rows - 1, -1, -211, device="cuda")
    named |= {"q": named["q"][sample], "positions": tokens - rows + sample}
    expect_selection(rule, out[:, sample], named)


@pytest.mark.gpu
@each_rule
def test_rows_and_pages_may_be_more_than_32_bits_apart(rule, arena):
    named = batch_of(rule, [(2, 3000)]).inputs(arena)
    q, keys, skipped = named["q"], named["keys"], 2**24
    memory = keys.new_empty(skipped + len(keys), 1, 128)
    memory[skipped:] = keys
    table = named["page_table"] + skipped * (4 if rule.pooled else 1) // rule.page_size
    far = {"keys": memory, "page_table": table}
    far["q"] = memory.as_strided(q.shape, (2**31 - 1024, 128, 1)).copy_(q)
    expect_selection(rule, getattr(selection, rule.op)(**named | far), named)


@pytest.mark.gpu
def test_sixteen_heads(arena):
    batch = Batch([(40, 3000), (3, 5000)], heads=16)
    batch.exact(selection.select_blocks, arena)
    replace(batch, requests=[(3, 5000)]).exact(selection.select_blocks, arena)


@pytest.mark.gpu
@each_rule
def test_the_portable_kernels_are_right_on_a_gpu_too(rule, arena, monkeypatch):
    monkeypatch.setattr(selection.cuda, "is_hopper", lambda device: False)
    replace(rule, dtype=FP8, as_served=True).exact(getattr(selection, rule.op), arena)

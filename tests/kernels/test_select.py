import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nsa_plugin import SparsePagedDecode, gather_kv_pages, gather_kv_slots
from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.select import Selection
from nsa_plugin.kernels.select.indexer import index_queries
from nsa_plugin.reference import select as reference
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.indexer import compare_queries
from nsa_plugin.verify.report import Place


@pytest.mark.parametrize("gather", [gather_kv_pages, reference.gather_kv_pages])
def test_the_example_with_tensorrt_llms_expected_lengths(gather, arena):
    table = arena.input("table", torch.arange(1, 17).view(2, 2, 4), torch.int32)
    indices = [[1, 2, -1, 0, 3], [0, 1, 2, 1, 3], [0, 1, -1, 2, 3], [1, -1, -1, 3, -1]]
    pages, lens = gather(table, *(arena.input("ints", v) for v in ([146, 195], indices, [0, 3, 5])))
    assert lens.tolist() == [[82, 67], [146, 67], [128, 67], [64, 3]]
    assert pages[0].tolist() == [[[2, 3, 0, 0], [6, 7, 0, 0]], [[9, 12, 0, 0], [13, 16, 0, 0]]]


def test_a_page_aligned_length_gives_whole_pages(arena):
    _, lens = gather_kv_pages(*Selection([192], [[[0, 1]], [[2, 0]]]).inputs(arena))
    assert lens.tolist() == [[128], [128]]


def test_a_smaller_selection_leaves_the_tail_and_shortens_the_length(arena):
    table, lengths, indices, offsets = Selection([400], [[[6, 1, 4, 0, 3]]]).inputs(arena)
    out = gather_kv_pages(table, lengths, indices, offsets)
    gather_kv_pages(table, lengths, indices.new_tensor([[5, 2, -1, -1, -1]]), offsets, out=out)
    assert out[0][0, 0, :5].tolist() == table[0, [2, 5, 3, 4, 6]].tolist()
    assert out[1].tolist() == [[128]]


@st.composite
def selections(draw):
    page_size, block_size = draw(
        st.sampled_from([(1, None), (64, None), (16, 40), (64, 8), (8, 64)])
    )
    lengths = draw(st.lists(st.integers(0, 60 * page_size), min_size=1, max_size=3))
    picks = [
        st.lists(st.integers(-2, n // (block_size or page_size) + 2), max_size=80) for n in lengths
    ]
    chosen = draw(st.lists(st.tuples(*picks), min_size=1, max_size=2))
    return Selection(lengths, chosen, page_size, block_size, draw(st.sampled_from([(), (2,)])))


@given(selection=selections())
def test_random_selections_match_the_reference(selection, device):
    arena = Arena(device)
    selection.gather(gather_kv_pages, arena)
    arena.check()


def test_no_input_value_reaches_outside_a_tensor(arena):
    table = arena.input("table", torch.arange(12).view(3, 4), torch.int32)
    lengths = arena.input("lengths", [2**40, -7, 256])
    indices = arena.input("indices", [[3, 4, 2**32 + 1, -(2**40), 2**26]])
    offsets = arena.input("offsets", [-9, 2**40, 2, 1])
    pages, lens = gather_kv_pages(table, lengths, indices, offsets)
    assert (pages.sum().item(), lens.tolist()) == (3, [[64, 0, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 64])
def test_a_captured_gather_follows_its_selection_at_a_million_tokens(page_size, arena, captured):
    width = 2**20 // page_size
    table, lengths, _, offsets = Selection([2**20] * 2, [[[0] * 300] * 2], page_size).inputs(
        arena, width
    )
    indices, out = table.new_zeros(2, 600), (table.new_zeros(2, 2, width), table.new_zeros(2, 2))
    inputs = (table, lengths, indices, offsets, page_size)
    graph = captured(lambda: gather_kv_pages(*inputs, out=out))
    for low in (0, -width, width - 200):
        indices.random_(low, width)
        expected = reference.gather_kv_pages(*inputs, out=(out[0].clone(), out[1].clone()))
        graph.replay()
        expect_equal("pages", out[0], expected[0])
        expect_equal("lens", out[1], expected[1])


def test_pages_and_lengths_may_share_a_buffer_but_not_an_entry(arena):
    table, seq_lens = arena.input("table", [[7, 5, 9]], torch.int32), arena.input("lengths", [150])
    inputs = (table, seq_lens, arena.input("indices", [[2, 0]]), arena.input("offsets", [0, 2]))
    both = table.new_zeros(4)
    pages = both[:3].view(1, 1, 3)
    with pytest.raises(ValueError, match=r"out\[1\] shares memory with out\[0\]"):
        gather_kv_pages(*inputs, out=(pages, both[2:3].view(1, 1)))
    assert not both.any()
    gather_kv_pages(*inputs, out=(pages, both[3:].view(1, 1)))
    assert both.tolist() == [7, 9, 0, 64 + 22]


def test_slots_worked_out_on_paper(arena):
    table = arena.input("table", [[7, 2], [3, 9]], torch.int32)
    tokens = arena.input("tokens", [[5, -1, 0], [8, 7, 2**40]])
    assert gather_kv_slots(table, tokens, 4).tolist() == [[9, -1, 28], [-1, 39, -1]]
    rows = arena.input("rows", [1, 2])
    assert gather_kv_slots(table, tokens, 4, table_rows=rows).tolist() == [[37, -1, 12], [-1] * 3]


def test_bad_input_is_named(arena):
    names = ("page_table", "seq_lens", "indices", "offsets")
    good = dict(zip(names, Selection([100, 9], [[[0], [0]]]).inputs(arena), strict=True))
    for name, value in [
        ("page_table", good["page_table"].long()),
        ("page_table", good["page_table"][:, None]),
        ("seq_lens", good["seq_lens"][:1]),
        ("indices", good["indices"][0]),
        ("offsets", good["offsets"][:2]),
        ("page_size", 0),
        ("block_size", -4),
        ("out", (good["page_table"], good["seq_lens"])),
    ]:
        with pytest.raises(ValueError, match=f"^{name}"):
            gather_kv_pages(**good | {name: value})
    with pytest.raises(ValueError, match=r"^token_indices"):
        gather_kv_slots(good["page_table"], good["indices"])
    with pytest.raises(ValueError, match=r"^num_qo_heads"):
        SparsePagedDecode(1, 6, 4, 128, 16)
    with pytest.raises(ValueError, match=r"^device"):
        SparsePagedDecode(1, 8, 4, 128, 16, device="cpu")


@pytest.mark.gpu
def test_a_tokens_index_query_has_the_same_bits_in_a_small_batch_and_a_large_one(arena):
    queries = (arena.normal(4096, 64, 128) * 4 ** arena.normal(4096, 64, 128)).bfloat16().cuda()
    by_token = (queries, arena.normal(4096, 64).cuda(), torch.arange(4096).cuda())
    table = arena.normal(4096, 64).cuda()
    small = [
        index_queries(*few, table, 1.0)
        for few in zip(*(t.split(16) for t in by_token), strict=True)
    ]
    last = (t[-16:] for t in by_token)
    confirm(compare_queries(Place("test", 16), "index", table, 1.0, *last, *small[-1]))
    for whole, parts in zip(
        index_queries(*by_token, table, 1.0), zip(*small, strict=True), strict=True
    ):
        assert torch.equal(whole.view(torch.uint8), torch.cat([p.view(torch.uint8) for p in parts]))

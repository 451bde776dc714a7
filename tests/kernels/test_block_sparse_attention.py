"""What `block_sparse_attention`'s conformance cases leave out: errors, launches and large sizes."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from nsa_plugin import block_sparse_attention, gather_kv_slots
from nsa_plugin.check.arena import expect_close, expect_equal
from nsa_plugin.check.cases.block_sparse_attention import BATCHES, ERROR, MINIMAX, QWEN, Batch
from nsa_plugin.kernels.block_sparse import (
    attention,
    attention_by_block,
    attention_by_row,
    attention_by_union,
)
from nsa_plugin.kernels.common import cuda
from nsa_plugin.reference import block_sparse_attention as reference

KERNELS = (attention_by_block, attention_by_row, attention_by_union)
SHAPES = pytest.mark.parametrize("shape", [MINIMAX, QWEN], ids=["minimax", "qwen"])
SMALL = Batch(QWEN._replace(selected=3, kv_heads=2), [(3, 70), (1, 9)])


def expect_attention(out, arguments, rows=None):
    expected = reference.block_sparse_attention(**arguments, only_rows=rows)
    expect_close("the result", out if rows is None else out[rows], expected, ERROR)


def test_the_reference_is_torchs_attention_under_a_mask():
    q, keys, values = torch.randn(3, 4, 128), torch.randn(12, 2, 128), torch.randn(12, 2, 128)
    table, blocks = torch.tensor([[2, 0, 1]]), torch.tensor([[[3, 0], [-1, 4], [5, 1]]] * 2)
    blocks[1, 0] = torch.tensor([2, 5])
    seen = [[[0, 1, 6, 7], [8, 9], [2, 3, 10]], [[4, 5], [8, 9], [2, 3, 10]]]
    mask = torch.tensor([[[t in row for t in range(12)] for row in head] for head in seen])
    in_order = [8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 6, 7]
    dense = [t[in_order].repeat_interleave(2, 1).transpose(0, 1) for t in (keys, values)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1), *dense, mask.repeat_interleave(2, 0), scale=0.2
    )
    request = (blocks, table, None, torch.tensor([11]), 0.2)
    out = reference.block_sparse_attention(q, keys, values, *request, block_size=2, page_size=4)
    expect_close("the result", out, expected.transpose(0, 1).double(), 1e-5)


def test_it_gathers_what_the_librarys_page_gathering_does(arena):
    arguments = Batch(QWEN._replace(selected=20), [(1, 300), (1, 256)]).arguments(arena)
    blocks = arguments["blocks"] = arguments["blocks"].clamp(max=63)
    gathered = arena.output("gathered", *blocks.shape)
    block_sparse_attention(**arguments, gathered=gathered)
    expect_equal("gathered", gathered[0], gather_kv_slots(arguments["page_table"], 4 * blocks[0]))


def test_kv_heads_may_share_one_selection(arena):
    arguments = SMALL.arguments(arena)
    arguments["blocks"] = arguments["blocks"][:1].expand(2, -1, -1)
    expect_attention(block_sparse_attention(**arguments), arguments)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q.float(), "q must be torch.bfloat16"),
        ("q", lambda q: q[..., :64], "q must have heads of 128 or 256"),
        ("q", lambda q: q[:, :0], "the heads of q"),
        ("q", lambda q: q[:, :11], "k_cache has 2 heads, which cannot share 11"),
        ("q", lambda q: q.new_zeros(4, 12, 260)[..., :256], "q must have rows aligned"),
        ("k_cache", lambda cache: cache.half(), "k_cache must be"),
        ("k_cache", lambda cache: cache[..., :128], "k_cache must have shape"),
        ("v_cache", lambda cache: cache[1:], "v_cache must have shape"),
        ("v_cache", lambda cache: cache.to(torch.float8_e4m3fn), "v_cache must be torch.bfloat16"),
        ("blocks", lambda blocks: blocks.transpose(0, 1), "blocks must have shape"),
        ("blocks", lambda blocks: blocks.long(), "blocks must be torch.int32"),
        ("page_table", lambda table: table[:1], "page_table must have shape"),
        ("cu_rows", lambda bounds: bounds[1:], "cu_rows must have shape"),
        ("seq_lens", lambda lengths: lengths.float(), "seq_lens must be"),
        ("seq_lens", lambda lengths: lengths[None], "seq_lens must have shape"),
        ("table_rows", lambda rows: rows[:1], "table_rows must have shape"),
        ("block_size", lambda _: 3, "block_size must divide page_size"),
        ("block_size", lambda _: 128, "block_size must be an integer from 1 to 64"),
        ("scale", lambda _: 0, "scale must be"),
        ("gathered", lambda gathered: gathered[:1], "gathered must have shape"),
        ("out", lambda out: out[:, 1:], "out must have shape"),
        ("out", lambda out: out[:1].expand(4, -1, -1), "out has overlapping rows"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, change, message, arena):
    arguments = SMALL.arguments(arena) | {"gathered": arena.output("gathered", 2, 4, 3)}
    out = arguments["out"] = arena.output("out", 4, 12, 256, dtype=torch.bfloat16)
    arguments.setdefault(name, arena.input("rows", [0, 1]))
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(**arguments | {name: change(arguments[name])})
    assert out.isnan().all()


def test_requests_without_bounds_must_share_the_rows_equally(arena):
    with pytest.raises(ValueError, match="2 requests, which cannot share 3 rows"):
        block_sparse_attention(
            **replace(SMALL, requests=[(2, 9), (1, 9)], equal_rows=True).arguments(arena)
        )


@pytest.fixture
def launches(monkeypatch):
    """Return a list of what an H200 would launch: each kernel's name, grid and arguments."""
    launched = []

    def stand_in(cubin, name, device):
        def launch(grid, threads, given, **options):
            copy = type(given[0]).from_buffer_copy(given[0])
            launched.append((name.removesuffix("_kernel"), grid, copy))

        return Mock(launch=launch, widest_cluster=Mock(return_value=16))

    for name, value in (("is_hopper", True), ("sms", 132), ("compile_for_hopper", b"")):
        monkeypatch.setattr(cuda, name, Mock(return_value=value))
    monkeypatch.setattr(cuda, "CudaKernel", stand_in)
    for module in KERNELS:
        monkeypatch.setattr(module, "load", module.load.__wrapped__)
    monkeypatch.setattr(attention_by_row, "_splits", attention_by_row._splits.__wrapped__)
    return launched


def attend_without_data(shape, requests, request_rows, **options):
    rows, on_meta = requests * request_rows, {"device": "meta"}
    q = torch.empty(rows, shape.group * shape.kv_heads, shape.width, **on_meta).bfloat16()
    cache = torch.empty(2**17, shape.kv_heads, shape.width, **on_meta).bfloat16()
    blocks = torch.empty(shape.kv_heads, rows, shape.selected, **on_meta).int()
    table = torch.empty(requests, 2**17 // shape.page_size, **on_meta).int()
    sizes = {"block_size": shape.block_size, "page_size": shape.page_size}
    lengths = torch.empty(requests, **on_meta).int()
    block_sparse_attention(q, cache, cache, blocks, table, None, lengths, 0.1, **sizes, **options)


SORTED = ["gather_pairs", "count_pairs", "place_bins", "list_pairs", "by_block", "merge_blocks"]


@pytest.mark.parametrize(
    ("shape", "requests", "request_rows", "invariant", "expected"),
    [
        (MINIMAX, 1, 8192, False, SORTED),
        (MINIMAX, 1, 512, True, SORTED),
        (MINIMAX, 256, 4, False, ["by_row"]),
        (MINIMAX, 8, 1, True, ["gather_pairs", "by_block", "merge_blocks"]),
        (QWEN, 1, 8192, False, ["list_union", "by_union", "by_row"]),
        (QWEN, 1, 8192, True, ["by_row"]),
        (QWEN, 64, 4, False, ["by_row"]),
    ],
)
def test_the_shapes_choose_the_kernels(
    shape, requests, request_rows, invariant, expected, launches
):
    attend_without_data(shape, requests, request_rows, invariant=invariant)
    assert [name for name, *_ in launches] == expected


def test_few_rows_are_split_among_the_sms_and_invariant_rows_always_alike(launches):
    for invariant in (False, True):
        for requests in (1, 64, 1024):
            attend_without_data(QWEN, requests, 1, invariant=invariant)
    assert [given.splits for *_, given in launches] == [16, 2, 1, 4, 4, 4]


def test_a_large_batch_takes_passes_that_cover_it_within_the_limit(launches):
    attend_without_data(MINIMAX._replace(group=16, kv_heads=4), 1, 5000)
    passes = [given for name, _, given in launches if name == "merge_blocks"]
    lists = [i for given in passes for i in range(given.first_list, given.first_list + given.lists)]
    assert lists == list(range(20_000))
    assert all(given.lists * 16 * 2 <= attention_by_block.MAX_PARTS for given in passes)


@SHAPES
def test_loading_a_models_kernels_leaves_nothing_to_compile(shape, launches):
    attention.load_kernels(shape.group, shape.width, False, shape.block_size, torch.device("meta"))
    loaded = list(cuda.compile_for_hopper.call_args_list)
    for rows in (1, 8192):
        attend_without_data(shape, 1, rows)
    assert launches and all(call in loaded for call in cuda.compile_for_hopper.call_args_list)


def test_every_field_of_the_batch_gets_its_own_value(launches):
    def strided(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    tensors = {
        "q": strided((3, 10, 128), (2000, 136, 1), torch.bfloat16),
        "k_cache": strided((70, 2, 128), (400, 144, 1), torch.bfloat16),
        "v_cache": strided((70, 2, 128), (480, 152, 1), torch.bfloat16),
        "blocks": strided((2, 3, 7), (40, 11, 1), torch.int32),
        "page_table": strided((6, 9), (13, 1), torch.int32),
        "gathered": torch.empty(2, 3, 7, dtype=torch.int32),
        "out": strided((3, 10, 128), (2400, 160, 1), torch.bfloat16),
    }
    integers = {
        "cu_rows": torch.empty(5, dtype=torch.int32),
        "seq_lens": strided((4,), (2,), torch.int64),
        "table_rows": strided((4,), (3,), torch.int32),
    }
    scales = {"scale": math.log(2), "k_scale": 0.5, "v_scale": 3}
    block_sparse_attention(**tensors, **integers, **scales, block_size=8, page_size=16)
    ((_, _, given),) = launches
    fields = {name: getattr(given.batch, name) for name, _ in given.batch._fields_}
    for name, tensor in integers.items():
        own, expected = fields.pop(name), (tensor.data_ptr(), *tensor.stride(), name == "seq_lens")
        assert (own.data, own.stride, own.is_wide) == expected
    assert fields == {
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        **{"q_row_stride": 2000, "q_head_stride": 136, "table_row_stride": 13},
        **{"out_row_stride": 2400, "out_head_stride": 160},
        **{"k_slot_bytes": 800, "k_head_bytes": 288, "v_slot_bytes": 960, "v_head_bytes": 304},
        **{"blocks_head_stride": 40, "blocks_row_stride": 11, "rows": 3, "requests": 4},
        **{"group": 5, "selected": 7, "block_size": 8, "entry_tokens": 16, "table_count": 6},
        **{"table_tokens": 144, "cache_slots": 70, "scale_log2": 0.5, "v_scale": 3},
    }


@pytest.mark.gpu
@SHAPES
@pytest.mark.parametrize("request_rows", [1, 4, 600])
def test_a_replay_for_one_request_reads_nothing_of_the_last_for_four(
    shape, request_rows, arena, captured
):
    batch = Batch(shape, [(request_rows, 4000)] * 4, noise=(0.05,), equal_rows=True)
    arguments = batch.arguments(arena)
    lengths = arguments["seq_lens"] = arguments["seq_lens"].clone()
    out = block_sparse_attention(**arguments)
    graph = captured(lambda: block_sparse_attention(**arguments, out=out))
    rows = list(range(0, len(out), len(out) // 4 // 7 + 1))
    for replayed in ([4000] * 4, [2500, 0, 0, 0]):
        lengths.copy_(torch.tensor(replayed))
        out.fill_(torch.nan)
        graph.replay()
        expect_attention(out, arguments, rows)
    assert not out[request_rows:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("noise", [0.05, 1.0])
def test_4000_rows_of_2112_tokens(noise, arena):
    batch = Batch(QWEN._replace(selected=528), [(4000, 20_000)], fp8=True, noise=(noise,))
    arguments = batch.arguments(arena)
    out = block_sparse_attention(**arguments)
    assert out.isfinite().all()
    expect_attention(out, arguments, [*range(0, 4000, 97), 3999])


@pytest.mark.gpu
@SHAPES
@pytest.mark.parametrize("rows", [2, 2000])
def test_rows_and_slots_may_be_more_than_32_bits_apart(shape, rows, arena):
    arguments = Batch(shape, [(rows, 3000)], noise=(0.05,)).arguments(arena)
    expected = block_sparse_attention(**arguments)

    def far_apart(tensor):
        strides = (2**31 // (len(tensor) - 1) // 8 * 8 + 4096, *tensor.stride()[1:])
        spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cuda")
        return spread.copy_(tensor)

    for name in ("q", "k_cache", "v_cache"):
        result = block_sparse_attention(**arguments | {name: far_apart(arguments[name])})
        expect_equal(f"the result with {name} spread", result, expected)
        torch.cuda.empty_cache()
    out = block_sparse_attention(**arguments, out=far_apart(torch.zeros_like(expected)))
    expect_equal("out", out, expected)


def served_tiles(arguments, monkeypatch):
    """Attend, and return for which tiles the unions did."""
    seen, run_plan = [], attention_by_union.run_plan
    monkeypatch.setattr(
        attention_by_union, "run_plan", lambda *a: seen.append(run_plan(*a)) or seen[0]
    )
    block_sparse_attention(**arguments)
    return seen[0].served[0].bool().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["prefill, FP8", "prefill, and rows that no request owns"])
def test_a_conformance_case_has_rows_that_share_and_rows_that_do_not(name, arena, monkeypatch):
    served = served_tiles(BATCHES[f"Qwen, {name}"].arguments(arena), monkeypatch)
    assert len(served) / 3 < sum(served) < len(served)


@pytest.mark.gpu
def test_a_few_tiles_that_share_do_not_keep_the_other_sms_waiting(arena, monkeypatch):
    batch = Batch(QWEN._replace(selected=65), [(4000, 20_000)], noise=(0.01, *[1.0] * 39))
    assert not any(served_tiles(batch.arguments(arena), monkeypatch))


@pytest.mark.gpu
def test_passes_change_no_bit(arena, monkeypatch):
    arguments = Batch(MINIMAX._replace(kv_heads=2), [(700, 5000), (301, 301)]).arguments(arena)
    expected = block_sparse_attention(**arguments)
    monkeypatch.setattr(attention_by_block, "MAX_PARTS", 7000)
    expect_equal("the result", block_sparse_attention(**arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("limit", ["the union's size", "the context"])
def test_tiles_past_a_limit_of_the_unions_are_still_served(limit, arena):
    """Qwen's draft steps pass such single tokens. The table repeats a few pages."""
    selected, length = (7000, 8000) if limit == "the union's size" else (64, 2**18 + 600)
    shape = QWEN._replace(block_size=1, selected=selected)
    arguments = Batch(shape, [(1200, 8000)], noise=(0.05,)).arguments(arena)
    arguments["page_table"] = arguments["page_table"][:, :125].repeat(1, 33)
    arguments["seq_lens"] = torch.full_like(arguments["seq_lens"], length)
    expect_attention(block_sparse_attention(**arguments), arguments, [*range(0, 1200, 50), 1199])

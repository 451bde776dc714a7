from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

from nsa_plugin import Metadata, Mode, build_metadata, copy_metadata, verify_metadata
from nsa_plugin.check.arena import Arena
from nsa_plugin.check.cases.metadata import Batch, shuffled_pool
from nsa_plugin.kernels.common import launch as launching
from nsa_plugin.kernels.metadata import build as metadata_build
from nsa_plugin.kernels.metadata import copy as metadata_copy
from nsa_plugin.kernels.metadata.build import PreparedBuild
from nsa_plugin.reference import metadata as reference

BUILDERS = pytest.mark.parametrize("build", [build_metadata, reference.build_metadata])


@BUILDERS
@pytest.mark.parametrize(
    ("mode", "extend_lens", "cache", "rows", "owners"),
    [
        (Mode.DECODE, None, [5, 1], [5, 1], [2, 1]),
        (Mode.TARGET_VERIFY, None, [8, 4], [6, 7, 8, 2, 3, 4], [2, 2, 2, 1, 1, 1]),
        (Mode.DRAFT_EXTEND, None, [5, 1], [3, 4, 5, 0, 0, 1], [2, 2, 2, 1, 1, 1]),
        (Mode.DRAFT_EXTEND, [2, 1], [5, 1], [4, 5, 1, 0, 0, 0], [2, 2, 1]),
    ],
)
def test_values_worked_out_on_paper(build, mode, extend_lens, cache, rows, owners, arena):
    slots = [[0] * 9, [12, 13, 14, 15, 4, 5, 6, 7, 20], [28, 29, 30, 31, 8, 9, 10, 11, 16]]
    out = Metadata.allocate(mode, 2, 9, 4, 3, token_table=True, device=arena.device)
    build(
        out,
        arena.input("seq_lens", [5, 1]),
        arena.input("requests", [2, 1]),
        arena.input("pool", slots, torch.int32),
        4,
        extend_lens and arena.input("extend_lens", extend_lens),
    )
    sparse = [min(length, 4) for length in rows]
    assert out.cache_seqlens.tolist() == cache
    assert out.cu_seqlens_k.tolist() == [0, cache[0], sum(cache)]
    assert out.seqlens_expanded.tolist() == rows
    assert out.sparse_seqlens.tolist() == sparse
    assert out.sparse_cu_seqlens_k.tolist() == [sum(sparse[:n]) for n in range(len(rows) + 1)]
    for row, owner in enumerate(owners):
        length = cache[2 - owner]
        assert out.page_table[row].tolist() == {1: [3, 0, 0], 2: [7, 2, 0]}[owner]
        assert out.token_table[row].tolist() == slots[owner][:length] + [0] * (9 - length)


@BUILDERS
def test_padding_rows_never_go_negative(build, arena):
    batch = Batch(Mode.DRAFT_EXTEND, [100, 1], 6, width=128)
    (out,) = batch.outputs(arena)
    build(out, *batch.inputs(arena))
    assert out.seqlens_expanded.tolist() == [95, 96, 97, 98, 99, 100, 0, 0, 0, 0, 0, 1]


def test_schedules_worked_out_on_paper(arena):
    batch = Batch(Mode.DECODE, [257, 0, 700], workers=3)
    (out,) = batch.outputs(arena)
    build_metadata(out, *batch.inputs(arena), topk_limits=((100, 1), (256, 2), (600, 2)))
    assert out.indexer_schedule.tolist() == [[0, 0], [0, 1], [2, 1], [3, 0]]
    assert out.topk_plan[:3].tolist() == [[256, 2], [0, 257], [2, 700]]


@st.composite
def batches(draw):
    mode, width = draw(st.sampled_from(Mode)), draw(st.sampled_from([1, 4, 6]))
    lengths = draw(st.lists(st.integers(0, 700) | st.integers(60_000, 500_000), max_size=9))
    counts = st.lists(st.integers(0, width), min_size=len(lengths), max_size=len(lengths))
    ragged = mode is Mode.DRAFT_EXTEND and lengths and draw(st.booleans())
    extend_lens = draw(counts) if ragged else None
    return Batch(mode, lengths, width, extend_lens, 700, backends=2, token_table=True, workers=7)


@given(batch=batches())
def test_random_batches_match_the_reference(batch, device):
    arena = Arena(device)
    batch.build(build_metadata, arena)
    arena.check()


@pytest.mark.parametrize("mode", Mode)
def test_stale_padding_equals_a_fresh_build(mode, arena):
    pool, requests = shuffled_pool(arena, 9, 3600), torch.arange(1, 9, device=arena.device)
    reused, fresh = (Metadata.allocate(mode, 8, 3600, 64, 4, device=arena.device) for _ in "ab")
    build_metadata(reused, requests + 100, requests, pool)
    lengths, requests = torch.where(requests <= 5, requests + 3500, 1), requests * (requests <= 5)
    build_metadata(reused, lengths, requests, pool)
    reference.build_metadata(fresh, lengths, requests, pool)
    reused.page_table[5 * reused.rows_per_request :, 1:] = 0  # past the padding's one token
    for name, buffer in fresh.buffers().items():
        assert torch.equal(getattr(reused, name), buffer), name


@pytest.mark.parametrize("backends", [1, 3, 12])
def test_any_number_of_backends_takes_one_launch(backends, arena, monkeypatch):
    launched = []
    for module in (metadata_build, metadata_copy):
        launch = module.launch
        monkeypatch.setattr(module, "launch", lambda *a, real=launch: launched.append(real(*a)))
    batch = Batch(Mode.DECODE, [70, 3], width=128, backends=backends)
    built, copied, inputs = batch.outputs(arena), batch.outputs(arena), batch.inputs(arena)
    build_metadata(built, *inputs)
    copy_metadata(built[-1], copied)
    assert len(launched) == 2
    verify_metadata(built + copied, *inputs)


@pytest.mark.parametrize("version", [triton.__version__, "a later one"])
def test_prepared_build_takes_fresh_strided_tensors_of_either_dtype(version, arena, monkeypatch):
    monkeypatch.setattr(
        launching, "triton", SimpleNamespace(**vars(triton) | {"__version__": version})
    )
    batch = Batch(Mode.TARGET_VERIFY, [9, 9], 2, width=400)
    (out,), (lengths, requests, pool, *_) = batch.outputs(arena), batch.inputs(arena)
    build = PreparedBuild(out, lengths, requests, pool)
    for dtype, step in ((torch.int32, 1), (torch.int64, 2), (torch.int32, 3)):
        lengths = (torch.arange(9, dtype=dtype, device=arena.device) * 37)[1::step]
        build(lengths, requests.to(dtype))
        verify_metadata(out, lengths[:2].contiguous(), requests, pool)
    with pytest.raises(ValueError, match="seq_lens"):
        build(lengths[:1], requests)


def test_offsets_past_32_bits(device):
    pool = torch.empty(2049, 1_048_586, dtype=torch.int32, device=device)
    pool[2048, :200] = torch.arange(640, 840)
    out = Metadata.allocate(Mode.DECODE, 1, 1_048_586, device=device)
    build_metadata(out, pool.new_tensor([200]), pool.new_tensor([2048]), pool)
    assert out.page_table[0, :5].tolist() == [10, 11, 12, 13, 0]


@pytest.mark.gpu
def test_output_rows_past_32_bits(arena):
    pool, lengths = shuffled_pool(arena, 1, 1_048_586), arena.input("lengths", [70] * 2049)
    out = Metadata.allocate(Mode.DECODE, 2049, 1_048_586, token_table=True)
    build_metadata(out, lengths, lengths * 0, pool)
    assert out.token_table[2048, :71].tolist() == [*pool[0, :70].tolist(), 0]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [65_535, 65_536, 65_537])
def test_more_rows_than_a_grid_axis_holds(rows, arena):
    batch = Batch(Mode.DECODE, [1 + row % 130 for row in range(rows)], width=130, workers=7)
    batch.build(build_metadata, arena)
    batch.copy(copy_metadata, arena)


@pytest.mark.gpu
def test_no_compile_after_warm_up(arena, compiles):
    pool = shuffled_pool(arena, 18, 2048)
    for step in range(500):
        size = (1, 3, 16, 17)[step % 4]
        out, copy = (Metadata.allocate(Mode.TARGET_VERIFY, size, 2048, 64, 4) for _ in "ab")
        requests = torch.arange(size + 1, device="cuda")[step % 3 == 2 :][:size]
        lengths = (torch.arange(size + 1, device="cuda") + 3 * step)[step % 3 == 1 :][:size]
        build_metadata(out, lengths, requests, pool)
        copy_metadata(out, copy)
        verify_metadata([out, copy], lengths, requests, pool)
        if step == 0:
            compiles.clear()
    assert compiles == []


@pytest.mark.gpu
def test_a_captured_build_and_copy_follow_their_inputs(arena, captured):
    batch = Batch(Mode.DRAFT_EXTEND, [9, 9, 9], 4, [1, 1, 1], backends=4, workers=7)
    (first, *rest), (lengths, requests, pool, topk, counts) = (
        batch.outputs(arena),
        batch.inputs(arena),
    )
    inputs = (lengths.clone(), requests, pool, topk, counts.clone())
    graph = captured(lambda: (build_metadata(first, *inputs), copy_metadata(first, rest)))
    inputs[0].copy_(torch.tensor([2500, 64, 65]))
    inputs[4].copy_(torch.tensor([4, 0, 2]))
    graph.replay()
    verify_metadata([first, *rest], *inputs)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("seq_lens", lambda t: t.float()),
        ("seq_lens", lambda t: t[:1]),
        ("seq_lens", lambda t: t.tolist()),
        ("seq_lens", lambda t: t.to("meta")),
        ("req_pool_indices", lambda t: t.repeat(2)[::2]),
        ("req_to_token", lambda t: t.long()),
        ("req_to_token", lambda t: t[:, ::2]),
        ("req_to_token", lambda t: t.repeat(1, 2)),
        ("index_topk", lambda _: 0),
        ("extend_lens", lambda _: torch.ones(2, dtype=torch.int32)),
        ("out", lambda _: []),
        ("out", lambda m: [m, replace(m, page_size=32)]),
        ("out", lambda m: replace(m, cu_seqlens_k=m.cu_seqlens_k[:2])),
    ],
)
def test_bad_input_is_named_and_changes_nothing(name, spoil, arena):
    batch = Batch(Mode.DECODE, [5, 6], width=128)
    (out,) = batch.outputs(arena)
    names = ("out", "seq_lens", "req_pool_indices", "req_to_token", "index_topk", "extend_lens")
    arguments = dict(zip(names, (out, *batch.inputs(arena)), strict=True))
    with pytest.raises(ValueError, match=f"^{name}"):
        build_metadata(**arguments | {name: spoil(arguments[name])})
    assert all((buffer == 0x7F7F7F7F).all() for buffer in out.buffers().values())


def test_copy_refuses_another_layout(device):
    src = Metadata.allocate(Mode.DECODE, 2, 128, token_table=True, device=device)
    with pytest.raises(ValueError, match=r"out\.token_table is None"):
        copy_metadata(src, replace(src, token_table=None))


def test_an_int64_length_past_32_bits_is_clamped(arena):
    batch = Batch(Mode.DECODE, [2**32 + 5, 5 - 2**32], width=100)
    (out,) = batch.outputs(arena)
    build_metadata(out, *batch.inputs(arena))
    assert out.cache_seqlens.tolist() == [2**30, 0]


def test_a_copy_stops_at_the_requests_length(arena):
    batch = Batch(Mode.TARGET_VERIFY, [62], 2, width=200, backends=2)
    source, target = batch.outputs(arena)
    build_metadata(source, *batch.inputs(arena))
    target.page_table.fill_(-7)
    copy_metadata(source, target)
    assert target.page_table.tolist() == [[int(source.page_table[0, 0]), -7, -7, -7]] * 2


def test_an_input_that_is_also_an_output_and_a_mode_that_is_a_string_are_refused(arena):
    batch = Batch(Mode.TARGET_VERIFY, [62], 2, width=200)
    (out,), (seq_lens, *rest) = batch.outputs(arena), batch.inputs(arena)
    with pytest.raises(ValueError, match=r"out\.cache_seqlens shares memory with seq_lens"):
        build_metadata(out, out.cache_seqlens, *rest)
    with pytest.raises(ValueError, match=r"out\.mode must be a Mode"):
        build_metadata(replace(out, mode="target_verify"), seq_lens, *rest)

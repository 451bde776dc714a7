"""What `fp4_index_scores`'s conformance cases leave out: its errors, graphs and largest offsets."""

import inspect

import pytest
import torch

from nsa_plugin import fp4_index_scores
from nsa_plugin.check.arena import expect_close, expect_within
from nsa_plugin.check.cases.fp4_scores import Requests
from nsa_plugin.reference import fp4_scores as reference


def arguments_of(requests, arena):
    return inspect.signature(fp4_index_scores).bind(*requests.inputs(arena)).arguments


def expect_scores(scores, arguments):
    expected = reference.fp4_index_scores(**arguments)
    if "blocks" not in arguments:
        scores = scores.masked_fill(expected.isinf(), -torch.inf)
    assert torch.equal(scores.isinf(), expected.isinf())
    expect_close("the scores", scores.nan_to_num(neginf=0), expected.nan_to_num(neginf=0), 1e-5)


def test_the_reference_reads_a_key_as_the_format_says():
    cache = torch.zeros(2, 8 * 68 + 16, dtype=torch.uint8)
    cache[1, 3 * 64], cache[1, 3 * 64 + 16], cache[1, 3 * 64 + 63] = 0xF1, 0x05, 0xA0
    cache[1, 8 * 64 + 3 * 4 : 8 * 64 + 4 * 4] = torch.tensor([127, 130, 0, 125])
    (key,) = reference.read_fp4_keys(cache, 8, torch.tensor([11]))
    found = {channel: value for channel, value in enumerate(key.tolist()) if value}
    assert found == {0: 0.5, 1: -6, 32: 24, 127: -0.25}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q.float(), "q must be torch.bfloat16"),
        ("q", lambda q: q[..., :64], "q must have shape"),
        ("q", lambda q: q[:, :0], "the heads of q"),
        ("q", lambda q: q.new_zeros(4, 32, 132)[..., :128], "q must have rows aligned"),
        ("weights", lambda weights: weights[:, 1:], "weights must have shape"),
        ("weights", lambda weights: weights.half(), "weights must be"),
        ("cache", lambda cache: cache[:, :-16], "cache must have 4352 bytes"),
        ("cache", lambda cache: cache.new_zeros(3, 4356), "cache must have rows aligned"),
        ("page_size", lambda _: 0, "page_size must be an integer"),
        ("page_size", lambda _: 12, "page_size must be a multiple of 8"),
        ("page_table", lambda table: table[[0, 1, 1]], "3 requests, which cannot share 4 rows"),
        ("page_table", lambda table: table[:0], "0 requests, which cannot share 4 rows"),
        ("page_table", lambda table: table.long(), "page_table must be torch.int32"),
        ("lengths", lambda lengths: lengths[:2], "lengths must have shape"),
        ("blocks", lambda blocks: blocks[:2], "blocks must have shape"),
        ("out", lambda out: out[:, 1:], "out must have shape"),
        ("out", lambda out: out[:1].expand(4, -1), "out has overlapping rows"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, change, message, arena):
    arguments = arguments_of(Requests([[9, 10], [70, 71]]), arena)
    out = arena.output("out", 4, 16, dtype=torch.float32)
    arguments |= {"blocks": arena.input("blocks", [[0, 1]] * 4, torch.int32), "out": out}
    with pytest.raises(ValueError, match=message):
        fp4_index_scores(**arguments | {name: change(arguments[name])})
    assert out.isnan().all()


@pytest.mark.parametrize("empty", ["cache", "page_table"])
def test_blocks_of_an_empty_cache_or_table_score_minus_infinity(empty, arena):
    arguments = arguments_of(Requests([[70]]), arena)
    arguments[empty] = arguments[empty][:0] if empty == "cache" else arguments[empty][:, :0]
    scores = fp4_index_scores(**arguments, blocks=arena.input("blocks", [[0, 1]], torch.int32))
    assert scores.tolist() == [[-torch.inf] * 16]


@pytest.mark.gpu
@pytest.mark.parametrize("request_rows", [1, 6])
def test_a_graph_follows_the_lengths_of_each_replay(request_rows, arena, captured):
    arguments = arguments_of(Requests([[40_000] * request_rows] * 3), arena)
    lengths = arguments["lengths"] = torch.zeros_like(arguments["lengths"])
    out = fp4_index_scores(**arguments)
    graph = captured(lambda: fp4_index_scores(**arguments, out=out))
    for longest in (40_000, 100, 9000):
        lengths.copy_(torch.randint(longest, lengths.shape, generator=arena.random))
        out.fill_(torch.nan)
        graph.replay()
        expect_scores(out, arguments)
        assert out[:, longest + 64 :].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("request_rows", "with_blocks"), [(1, False), (6, False), (2, True)])
def test_rows_too_long_for_each_thread_block_to_list_at_once(request_rows, with_blocks, arena):
    """The table of 16M keys repeats a few pages, so the reference need score only those."""
    arguments = arguments_of(Requests([[640] * request_rows]), arena)
    few = reference.fp4_index_scores(**arguments)[:, :640].unflatten(1, (10, 64))
    order = torch.randint(10, (2**18,), generator=arena.random).cuda()
    arguments["page_table"] = arguments["page_table"][:, order]
    arguments["lengths"] = torch.full_like(arguments["lengths"], 2**24)
    expected = few[:, order].flatten(1)
    if with_blocks:
        blocks = arena.permutation(2**21).cuda()
        arguments["blocks"] = blocks.repeat(request_rows, 1)
        expected = expected.unflatten(1, (-1, 8))[:, blocks].flatten(1)
    scores = fp4_index_scores(**arguments)
    expect_within("the scores", scores, expected, 1e-5 * float(few.abs().max()))


@pytest.mark.gpu
@pytest.mark.parametrize("with_blocks", [False, True])
def test_rows_and_pages_may_be_more_than_32_bits_apart(with_blocks, arena):
    def far_apart(tensor, reach):
        strides = (reach // (len(tensor) - 1) // 16 * 16 + 16, *tensor.stride()[1:])
        spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cuda")
        return spread.copy_(tensor)

    arguments = arguments_of(Requests([[150, 151], [90, 91]]), arena)
    if with_blocks:
        arguments["blocks"] = arena.input("blocks", [[11, 0, 18]] * 4, torch.int32)
    out = far_apart(fp4_index_scores(**arguments).fill_(torch.nan), 2**31)
    spread = {"cache": far_apart(arguments["cache"], 2**33), "q": far_apart(arguments["q"], 2**31)}
    expect_scores(fp4_index_scores(**arguments | spread, out=out), arguments)

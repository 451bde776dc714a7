"""`SparsePagedDecode` with real FlashInfer, against float64 with NaN in every unselected page."""

import random
import runpy
from pathlib import Path

import pytest
import torch

from nsa_plugin import SparsePagedDecode
from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.cases.paged_decode import CASES, attention_inputs
from nsa_plugin.check.cases.select import Selection
from nsa_plugin.reference.attention import sparse_attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.op == "SparsePagedDecode"], ids=lambda case: case.name
)
def test_conforms(case, device):
    case.run(SparsePagedDecode, device)


@pytest.mark.parametrize(("group", "layout"), [(4, "NHD"), (7, "HND"), (1, "NHD"), (16, "HND")])
def test_one_graph_is_right_as_selections_grow_shrink_and_empty(group, layout, arena, captured):
    dice, width = random.Random(group), 256

    def inputs(lengths, counts):
        def choose(length, count):
            chosen = dice.sample(range(-(-length // 64)), count)
            return chosen + [-1] * (width - count)

        chosen = [[choose(*pair) for pair in zip(lengths, own, strict=True)] for own in counts]
        return attention_inputs(Selection(lengths, chosen), arena, group, width)

    static = [tensor.clone() for tensor in inputs([64, 64], [[1, 1], [1, 1]])]
    if layout == "HND":
        static[1:3] = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in static[1:3])
    caches = [cache.transpose(1, 2) if layout == "HND" else cache for cache in static[1:3]]
    decode = SparsePagedDecode(2, 2 * group, 2, 128, width, kv_layout=layout)
    out = torch.empty_like(static[0])
    graph = captured(lambda: decode(static[0], *caches, *static[3:], out=out))
    for lengths, counts in [
        ([16384, 16001], [[256, 251], [200, 1]]),  # far past anything seen at capture
        ([5000, 300], [[5, 5], [5, 5]]),
        ([5000, 300], [[2, 0], [0, 2]]),  # a stale tail, whose pages now hold NaN
        ([0, 9000], [[0, 141], [0, 0]]),
    ]:
        fresh = inputs(lengths, counts)
        for old, new in zip(static, fresh, strict=True):
            old.copy_(new)
        out.fill_(torch.nan)
        graph.replay()
        expect_close("out", out, sparse_attention(*fresh), 1e-2)
        empty = torch.tensor(counts).T.repeat_interleave(group, 1) == 0
        assert torch.equal(~out.any(-1).cpu(), empty)


def test_an_empty_batch_and_a_wrong_cache(arena):
    query, keys, values, *selection = attention_inputs(Selection([70], [[[1]]]), arena, 4)
    table, lengths, indices, offsets = selection
    none = (table[:0], lengths[:0], indices, offsets[:1])
    assert SparsePagedDecode(0, 4, 1, 128, 2)(query[:0], keys, values, *none).shape == (0, 4, 128)
    with pytest.raises(ValueError, match=r"^key_cache"):
        SparsePagedDecode(1, 4, 1, 128, 2)(query, keys.half(), values, *selection)


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sparse_decode.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-2

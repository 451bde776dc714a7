"""What the conformance cases of DeepSeek-V4's metadata do not show."""

from dataclasses import replace

import pytest
import torch

from nsa_plugin import Mode
from nsa_plugin.check.arena import expect_equal
from nsa_plugin.check.cases.v4_metadata import DECODE, V41_DECODE, V41_VERIFY, VERIFY, Batch
from nsa_plugin.kernels.metadata.rejected import PreparedClear, clear_rejected_drafts
from nsa_plugin.kernels.metadata.v4_buffers import WindowBatch, WindowMetadata
from nsa_plugin.kernels.metadata.v4_metadata import build_window_metadata
from nsa_plugin.kernels.registry import OPS
from nsa_plugin.reference import v4_metadata as reference


@pytest.mark.parametrize("build", [build_window_metadata, reference.build_window_metadata])
def test_a_verify_step_worked_out_by_hand(build, device):
    """Request 1 has pages 3 and 1, which are pages 0 and 2 of the window's cache."""
    with torch.device(device):
        offsets = torch.arange(256)
        table = (torch.tensor([[0, 0], [3, 1]])[..., None] * 256 + offsets).flatten(1).int()
        mapping = (torch.tensor([9, 2, 9, 0])[:, None] * 256 + offsets).flatten()
        inputs = torch.tensor([255]), torch.tensor([1]), torch.tensor([1023, 256])
    out = WindowMetadata.allocate(VERIFY._replace(width=2, pages=2), 1, device)
    build(out, WindowBatch(*inputs, table, mapping))
    assert out.lengths.tolist() == [256, 257]
    assert out.window_slots[:, :2].tolist() == [[255, 254], [512, 255]]
    assert out.window_out.tolist() == [[255], [512]]
    assert out.page_table.tolist() == [[3, 1], [3, 1]]
    assert out.c128_slots[0, :3].tolist() == [6, 7, -1]
    assert (out.c4_out.tolist(), out.c128_out.tolist()) == ([255, 0], [7, 0])
    assert out.c4_groups.tolist() == [[256, 7 << 16, 2, 3], [-1, 0, -1, -1]]
    assert out.c4_writes.tolist() == [[0, 15], [1, 32]]
    assert out.c128_groups[0].tolist() == [256, 127 << 16, 2, 3]
    assert out.c128_writes.tolist() == [[0, 511], [1, 256]]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [DECODE, VERIFY, V41_DECODE, V41_VERIFY])
def test_many_rows_at_a_context_of_a_million(layout, arena):
    lengths = [2**20 - 200, *torch.randint(1, 200_000, (299,), generator=arena.random).tolist()]
    Batch(layout._replace(pages=4097), lengths).build(build_window_metadata, arena)


@pytest.mark.parametrize(
    ("complaint", "in_batch", "in_out"),
    [
        ("out_cache_loc must have shape", lambda b: {"out_cache_loc": b.seq_lens}, None),
        ("full_to_window must be torch.int64", lambda b: {"full_to_window": b[4].int()}, None),
        ("out.c4_writes must be a tensor", None, lambda out: {"c4_writes": None}),
        ("out.lengths must have shape", None, lambda out: {"lengths": out.lengths[:1]}),
        ("shares memory", None, lambda out: {"positions": out.lengths}),
        ("index_page_size", None, lambda out: {"layout": VERIFY._replace(index_page_size=48)}),
        ("c4_ring", None, lambda out: {"layout": VERIFY._replace(mode=Mode.DRAFT_EXTEND)}),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(complaint, in_batch, in_out, arena):
    case = Batch(VERIFY, [5])
    batch, out = case.inputs(arena), case.outputs(arena)
    before = out.window_slots.clone()
    with pytest.raises(ValueError, match=complaint):
        build_window_metadata(
            replace(out, **in_out(out)) if in_out else out,
            batch._replace(**in_batch(batch)) if in_batch else batch,
        )
    expect_equal("window_slots", out.window_slots, before)


@pytest.mark.parametrize("case", OPS["clear_rejected_drafts"].cases(), ids=lambda case: case.name)
def test_a_prepared_clear_passes_the_same_cases(case, device):
    def prepared(states, *arguments):
        PreparedClear(states, arguments[-1])(*arguments[:-1])

    case.run(prepared, device)


def test_clearing_names_a_bad_argument(device):
    state, ones = torch.ones(8, 4, device=device), torch.ones(2, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="accept_lens must have shape"):
        clear_rejected_drafts([state], ones, ones, ones[:1], 2, 4)
    with pytest.raises(ValueError, match=r"states\[1\] must have shape"):
        clear_rejected_drafts([state, state[:4].clone()], ones, ones, ones, 2, 4)
    assert state.all()

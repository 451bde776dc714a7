"""The verifier for DeepSeek-V4's metadata: its reports, its dumps, and what it must let pass."""

import pytest

from nsa_plugin import Mode, VerificationError
from nsa_plugin.check.cases.v4_metadata import BATCHES, DECODE, VERIFY, Batch
from nsa_plugin.cli import main
from nsa_plugin.kernels.metadata.v4_buffers import WindowLayout
from nsa_plugin.kernels.metadata.v4_metadata import build_window_metadata
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.dump import load_dump, save_dump
from nsa_plugin.verify.reproduce import reproduce
from nsa_plugin.verify.v4_metadata import ExpectedWindowMetadata

TWO_DRAFTS = Batch(VERIFY._replace(width=2), [4, 638])


def built(case, arena):
    batch, out = case.inputs(arena), case.outputs(arena)
    batch = batch._replace(full_to_window=batch.full_to_window.clone())
    expected = ExpectedWindowMetadata(out, batch)
    build_window_metadata(out, batch)
    return out, batch, expected


def failure(case, arena, field, entry):
    out, _, expected = built(case, arena)
    confirm(expected.comparisons())
    getattr(out, field)[entry] += 7
    with pytest.raises(VerificationError) as caught:
        confirm(expected.comparisons())
    return caught.value


@pytest.mark.parametrize(
    ("case", "field", "entry", "step"),
    [
        (TWO_DRAFTS, "window_slots", (2, 127), None),
        (TWO_DRAFTS, "page_table", (3, 2), None),
        (TWO_DRAFTS, "page_table", (0, 9), None),
        (TWO_DRAFTS, "c4_groups", (0, 2), None),
        (TWO_DRAFTS, "c128_out", (3,), None),
        (Batch(DECODE, [300]), "c4_groups", (0, 1), None),
        (BATCHES["the draft's steps"], "window_out", (1, 2), 2),
        (Batch(WindowLayout(Mode.DRAFT_EXTEND, 2), [700]), "window_slots", (0, 0), None),
    ],
)
def test_a_wrong_entry_is_named_and_reproduced_from_its_dump(
    case, field, entry, step, arena, tmp_path
):
    error = failure(case, arena, field, entry)
    assert (error.field, error.draft_step, error.count) == (field, step, 1)
    assert (error.row, error.column)[: len(entry)] == entry
    assert error.actual == error.expected + 7
    if arena.device.type == "cpu":
        again = reproduce(load_dump(save_dump(error, tmp_path)))
        assert str(again.error) == str(error) and again.kernel_is_right


def test_every_buffer_but_the_selection_is_checked(arena):
    out, _, expected = built(TWO_DRAFTS, arena)
    missed = []
    for name, buffer in out.buffers().items():
        buffer[1] += 1
        if not any(each.differs for each in expected.comparisons()):
            missed.append(name)
        buffer[1] -= 1
    assert missed == ["c4_slots"]


def test_slots_that_are_freed_before_the_graph_reads_them_are_no_mismatch(arena):
    out, batch, expected = built(TWO_DRAFTS, arena)
    before = out.window_slots.clone()
    batch.full_to_window.zero_()
    build_window_metadata(out, batch)
    assert not out.window_slots.equal(before)
    confirm(expected.comparisons())


@pytest.mark.parametrize("setting", ["pages", "width", "request"])
def test_a_damaged_dump_is_refused(setting, arena, tmp_path, capsys):
    error = failure(Batch(DECODE, [300]), arena, "lengths", 0)
    error.evidence.settings[setting] = 2**30
    assert main(["replay", str(save_dump(error, tmp_path))]) == 2
    assert "damaged dump" in capsys.readouterr().err

import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from nsa_plugin import Mode, VerificationError, build_metadata, verify_metadata
from nsa_plugin.check.cases.metadata import Batch
from nsa_plugin.cli import main
from nsa_plugin.settings import Settings
from nsa_plugin.verify.dump import load_dump, save_dump
from nsa_plugin.verify.metadata import ExpectedMetadata
from nsa_plugin.verify.replays import ReplayVerifier
from nsa_plugin.verify.reproduce import reproduce

BATCH = Batch(Mode.TARGET_VERIFY, [70, 300], 2, width=400, backends=3, token_table=True, workers=3)


def failure(arena, field, index, batch=BATCH):
    group, inputs = batch.outputs(arena), batch.inputs(arena)
    build_metadata(group, *inputs)
    right = int(getattr(group[2], field)[index].flatten()[0])
    getattr(group[2], field)[index] += 7
    with pytest.raises(VerificationError) as caught:
        verify_metadata(group, *inputs)
    return caught.value, right


@pytest.mark.parametrize(
    ("field", "index"),
    [
        ("cache_seqlens", (1,)),
        ("cu_seqlens_k", (0,)),
        ("seqlens_expanded", (3,)),
        ("sparse_seqlens", (2,)),
        ("sparse_cu_seqlens_k", (4,)),
        ("page_table", (3, 4)),
        ("token_table", (1, 71)),
        ("indexer_schedule", (2, 1)),
        ("topk_plan", (0, 0)),
    ],
)
def test_one_wrong_entry_is_named_dumped_and_reproduced(field, index, arena, tmp_path):
    error, right = failure(arena, field, index)
    report = (
        f"{field}[row {index[0]}, column {(*index, 0)[1]}] expected {right}, actual {right + 7}"
    )
    assert (
        str(error) == f"mode target_verify, batch size 2, draft step 2: {report}; 1 entry differs"
    )
    assert str(pickle.loads(pickle.dumps(error))) == str(error)

    path = save_dump(error, tmp_path)
    assert path.stat().st_size < 4096
    if arena.device.type == "cpu":
        result = reproduce(load_dump(path))
        assert str(result.error) == str(error)
        assert result.kernel_is_right is (None if field == "topk_plan" else True)


def test_the_first_of_many_is_named_and_all_are_counted(arena):
    error, _ = failure(arena, "page_table", (slice(2, 4), slice(1, 4)))
    assert (error.row, error.column, error.count) == (2, 1, 6)


def test_table_tails_are_unspecified_unless_watched_from_before(arena):
    batch = Batch(Mode.DECODE, [70, 300], width=400)
    (out,), inputs = batch.outputs(arena), batch.inputs(arena)
    expected = ExpectedMetadata(out, *inputs)
    build_metadata(out, *inputs)
    expected.check()
    out.page_table[0, 2] = 5
    verify_metadata(out, *inputs)
    with pytest.raises(VerificationError, match=r"row 0, column 2.*outside the live region"):
        expected.check()


def test_every_nth_replay_is_checked_for_each_owner(tmp_path):
    verifier, ran = ReplayVerifier(3, tmp_path), []
    for turn in range(7):
        for kind in ("draft", "verify", "extend"):
            if verifier.is_due(kind):
                verifier.expect(kind, kind, [lambda turn=turn: ran.append(turn) or []])
            verifier.after_replay()
    assert ran == [0] * 3 + [3] * 3 + [6] * 3
    assert (verifier.replays, verifier.verified) == (21, {"draft": 3, "verify": 3, "extend": 3})


@pytest.mark.parametrize("writable", [True, False])
def test_a_failing_replay_is_reported_with_or_without_its_dump(writable, arena, tmp_path):
    error, _ = failure(arena, "page_table", (0, 1))
    (tmp_path / "file").touch()
    verifier = ReplayVerifier(1, tmp_path / ("dumps" if writable else "file"))

    def check():
        raise error

    verifier.expect("owner", "decode", [check])
    with pytest.raises(VerificationError, match="nsa-plugin replay" if writable else "no dump"):
        verifier.after_replay()
    assert len(list(tmp_path.glob("dumps/*.safetensors"))) == writable
    assert not verifier.verified


def test_a_version_1_dump_still_opens():
    error = load_dump(Path(__file__).parents[1] / "data/dump-v1.safetensors")
    assert (error.field, error.row, error.column, error.draft_step) == ("page_table", 3, 4, 2)
    assert error.evidence.tensors["seq_lens"].tolist() == [300]
    assert error.evidence.tensors["actual"][4] == error.actual == error.expected + 7


def test_unreadable_dumps_get_a_clear_message(arena, tmp_path, capsys):
    good = save_dump(failure(arena, "page_table", (0, 1))[0], tmp_path).read_bytes()
    files = {
        "truncated": good[:-9],
        "not a safetensors file": b"",
        "not an nsa-plugin dump": safetensors.torch.save({"weight": torch.ones(2)}),
        "version 4": good.replace(b'"version":"3"', b'"version":"4"'),
        "kind 'xyz_metadata'": good.replace(b'"dsa_metadata"', b'"xyz_metadata"'),
        "incomplete ('kind')": good.replace(b'"kind"', b'"kine"'),
        "header is incomplete": good.replace(b'"report"', b'"retort"'),
        "tensors do not fit": good.replace(b'"slots"', b'"slats"'),
    }
    for message, content in files.items():
        (tmp_path / "dump").write_bytes(content)
        assert main(["replay", str(tmp_path / "dump")]) == 2
        assert message in capsys.readouterr().err
    assert main(["replay", str(tmp_path / "missing")]) == 2


@pytest.mark.parametrize(
    ("text", "every"),
    [("", 0), ("0", 0), ("off", 0), ("False", 0), ("1", 1), ("true", 1), (" ON", 1), ("100", 100)],
)
def test_usual_spellings(text, every, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", text)
    assert Settings.from_env().verify_every == every


@pytest.mark.parametrize("name", ["VERIFY", "SHARE_STEPS", "FUSED_SOFTMAX"])
@pytest.mark.parametrize("text", ["-1", "1.5", "always"])
def test_other_values_are_errors_that_name_the_variable(name, text, monkeypatch):
    monkeypatch.setenv(f"NSA_PLUGIN_{name}", text)
    with pytest.raises(ValueError, match=f"NSA_PLUGIN_{name}='{text}'"):
        Settings.from_env()

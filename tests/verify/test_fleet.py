"""A verifier that stays on: what it reports, what it caps, and what it does with damaged dumps."""

import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from nsa_plugin import VerificationError
from nsa_plugin.cli import main
from nsa_plugin.verify import dump
from nsa_plugin.verify.metadata import meaningful
from nsa_plugin.verify.replays import MAX_REPORTS, ReplayVerifier

RELEASED = Path(__file__).parents[1] / "data/dump-v1.safetensors"


def fail():
    raise VerificationError("decode", 1, None, "page_table", 0, 1, 5, 6, 1)


def replay(verifier, check):
    verifier.expect(None, "decode", [check])
    verifier.after_replay()


def test_warn_keeps_serving_and_caps_its_logs_and_dumps(tmp_path, caplog):
    verifier = ReplayVerifier(1, tmp_path, stop_on_mismatch=False)
    for check in [fail] * 50 + [tuple]:
        replay(verifier, check)
    assert (verifier.replays, verifier.mismatches, verifier.verified) == (51, 50, {"decode": 1})
    assert caplog.text.count("page_table[row 0") == len(list(tmp_path.iterdir())) == MAX_REPORTS
    assert caplog.text.count("counted, but not reported") == 1


def test_restarts_cannot_fill_the_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(dump, "MAX_DUMPS", 2)
    for _ in range(3):
        with pytest.raises(VerificationError) as caught:
            replay(ReplayVerifier(1, tmp_path), fail)
    assert "already holds 2 dumps" in str(caught.value) and len(list(tmp_path.iterdir())) == 2


def test_a_report_names_its_worker_and_survives_a_dump_and_a_pickle(tmp_path):
    with pytest.raises(VerificationError) as caught:
        replay(ReplayVerifier(1, tmp_path), fail)
    error = caught.value
    for fact in ("rank 0", "GPU ", "nsa-plugin 0.", "sglang ", "torch 2.", "triton 3."):
        assert fact in str(error).splitlines()[1]
    assert dump.load_dump(error.dump_path).origin == error.origin
    copied = pickle.loads(pickle.dumps(error))
    assert (copied.dump_path, str(copied)) == (next(tmp_path.iterdir()), str(error))


def test_a_write_that_fails_leaves_no_file(tmp_path, monkeypatch):
    def disk_is_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save", disk_is_full)
    with pytest.raises(VerificationError, match="no dump was written: No space"):
        replay(ReplayVerifier(1, tmp_path), fail)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("settings", "draft_tokens", 100_000),
        ("settings", "page_size", 400_000_000),
        ("settings", "index_topk", "many"),
        ("report", "count", None),
        ("report", "field", 7),
    ],
)
def test_a_damaged_header_is_refused_by_name(part, name, value, tmp_path, capsys):
    with safetensors.safe_open(RELEASED, "pt") as file:
        header = file.metadata()
    header[part] = json.dumps(json.loads(header[part]) | {name: value})
    safetensors.torch.save_file(safetensors.torch.load_file(RELEASED), tmp_path / "dump", header)
    assert main(["replay", str(tmp_path / "dump")]) == 2
    assert name in capsys.readouterr().err.partition("damaged dump")[2]


def test_every_column_that_flashmla_reads_is_compared():
    """The second part has no request, so its flags are undefined, like the padding."""
    schedule = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7], [2, 1, 0, 0, 0, 9, 9, 9]])
    kept = meaningful("flashmla_metadata", schedule)
    assert kept.tolist() == [[0, 1, 2, 3, 4, 5, 6], [2, 1, 0, 0, 0, 0, 0]]

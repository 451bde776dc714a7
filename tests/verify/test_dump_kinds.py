"""A dump's header says what its tensors mean, and dumps from before that header still open."""

from pathlib import Path

import pytest
import safetensors.torch

from nsa_plugin import VerificationError
from nsa_plugin.verify.dump import load_dump, save_dump
from nsa_plugin.verify.reproduce import reproduce

DATA = Path(__file__).parents[1] / "data"


def header_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_a_version_2_dump_opens_whole():
    """Release 0.4.0 wrote it, for a verify step with 7 added to one entry of the page table."""
    error = load_dump(DATA / "dump-v2.safetensors")
    assert str(error).startswith(
        "mode target_verify, batch size 2, draft step none: "
        "page_table[row 3, column 2] expected 28, actual 35; 1 entry differs"
    )
    assert error.origin["nsa-plugin"] == "0.4.0"
    assert error.evidence.settings == {
        **{"width": 2, "steps": 1, "pages": 10, "index_topk": 512, "request": 1},
        **{"c4_ring": 16, "c128_ring": 256, "window_page_size": 256},
    }
    stored = safetensors.torch.load_file(DATA / "dump-v2.safetensors")
    assert error.evidence.tensors.keys() == stored.keys()
    assert all(error.evidence.tensors[name].equal(tensor) for name, tensor in stored.items())
    assert stored["seq_lens"].tolist() == [4, 638]


@pytest.mark.parametrize(("name", "kind"), [("v1", "dsa_metadata"), ("v2", "v4_metadata")])
def test_both_families_write_one_version_and_their_own_kind(name, kind, tmp_path, device):
    old = load_dump(DATA / f"dump-{name}.safetensors")
    path = save_dump(old, tmp_path)
    assert (header_of(path)["version"], header_of(path)["kind"]) == ("3", kind)
    if device.type == "cpu":
        again = reproduce(load_dump(path)).error
        assert (again.row, again.column, again.expected) == (old.row, old.column, old.expected)


def test_a_dump_without_tensors_is_a_report_in_either_version(tmp_path):
    path = save_dump(VerificationError("decode", 1, None, "top-k", 0, 0, 1, 2, 1), tmp_path)
    header = header_of(path)
    assert header.pop("kind") == "report"
    safetensors.torch.save_file({}, tmp_path / "old", header | {"version": "1"})
    assert load_dump(tmp_path / "old").evidence == load_dump(path).evidence

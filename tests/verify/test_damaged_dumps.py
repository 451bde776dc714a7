"""A dump whose parts do not fit together gets exit status 2, and no verdict."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from nsa_plugin.cli import main
from nsa_plugin.kernels.metadata.v4_buffers import WindowMetadata
from nsa_plugin.metadata import Metadata

DATA = Path(__file__).parents[1] / "data"
either_format = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture
def refusal(tmp_path, capsys):
    """Return what `replay` says of a released dump after some changes."""

    def refusal(version, change=lambda tensors: tensors, **parts):
        source = DATA / f"dump-v{version}.safetensors"
        with safetensors.safe_open(source, "pt") as file:
            header = file.metadata()
        for name, part in parts.items():
            is_text = isinstance(part, str)
            header[name] = part if is_text else json.dumps(json.loads(header[name]) | part)
        tensors = change(safetensors.torch.load_file(source))
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, tmp_path / "dump", header)
        assert main(["replay", str(tmp_path / "dump")]) == 2
        output = capsys.readouterr()
        assert "eproduced" not in output.out and "damaged dump" in output.err
        return output.err.partition("damaged dump")[2]

    return refusal


@either_format
@pytest.mark.parametrize("name", ["row", "column"])
@pytest.mark.parametrize("value", [-1, 10, 2**70])
def test_an_entry_outside_the_field_is_refused(version, name, value, refusal):
    assert f"{name} must be" in refusal(version, report={name: value})


@either_format
@pytest.mark.parametrize("names", [["actual"], ["expected"], ["actual", "expected"]])
@pytest.mark.parametrize(
    "damage",
    [lambda t: t[:0], lambda t: t[:1], lambda t: t[None], torch.Tensor.float, torch.zeros_like],
    ids=["empty", "one entry", "another axis", "floats", "zeroed"],
)
def test_a_buffer_that_is_not_the_reported_one_is_refused(version, names, damage, refusal):
    refusal(version, lambda tensors: tensors | {name: damage(tensors[name]) for name in names})


@pytest.mark.parametrize("name", ["seq_lens", "page_starts", "recent", "recent_in_window"])
def test_an_input_that_was_cut_short_is_refused(name, refusal):
    assert name in refusal(2, lambda tensors: tensors | {name: tensors[name][:1]})


def test_a_dump_that_lost_its_tensors_is_no_bare_report(refusal):
    assert "tensors are missing" in refusal(2, lambda _: {})


@either_format
@pytest.mark.parametrize("part", ["report", "settings", "origin"])
def test_deep_nesting_is_refused(version, part, refusal):
    assert "nested too deeply" in refusal(version, **{part: "[" * 100_000})


@pytest.mark.parametrize(
    ("version", "report", "settings", "tensors", "limit"),
    [
        (2, {"batch_size": 2**16}, {"width": 256, "pages": 1, "index_topk": 1}, {}, "rows"),
        (2, {"batch_size": 2**12}, {"pages": 2**13}, {}, "entries"),
        (1, {}, {"draft_tokens": 256, "page_size": 1}, {"slots": (1, 2**20)}, "entries"),
        (
            1,
            {"field": "indexer_schedule", "batch_size": 2**12, "row": 4, "column": 0},
            {},
            {"seq_lens": (2**12,)},
            "scheduled tokens",
        ),
    ],
)
def test_sizes_are_refused_before_anything_is_allocated(
    version, report, settings, tensors, limit, refusal, monkeypatch
):
    for buffers in (Metadata, WindowMetadata):
        monkeypatch.setattr(buffers, "allocate", lambda *_, **__: pytest.fail("it allocated"))
    large = {name: torch.full(shape, 2**30, dtype=torch.int32) for name, shape in tensors.items()}
    said = refusal(version, lambda given: given | large, report=report, settings=settings)
    assert f"the count of {limit}" in said

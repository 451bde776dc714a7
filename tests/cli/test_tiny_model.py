import resource

import pytest
import torch
from safetensors.torch import load_file

from nsa_plugin.cli import main
from nsa_plugin.local_server.tiny_model import read_weights, write_tiny_model


@pytest.mark.parametrize(
    ("arch", "draft"), [("v32", "2.eh_proj"), ("glm-shared", "4.eh_proj"), ("v4", "3.e_proj")]
)
def test_tiny_model_has_scaled_distinct_weights_and_a_draft_layer(arch, draft, tmp_path, capsys):
    assert main(["tiny-model", str(tmp_path), "--arch", arch]) == 0
    tensors = load_file(tmp_path / "model.safetensors")
    assert f"model.layers.{draft}.weight" in tensors
    matrices = [t for name, t in tensors.items() if t.ndim == 2 and not name.endswith("ape")]
    assert all(abs(t[:64].float().std() * t.shape[1] ** 0.5 - 1) < 0.05 for t in matrices)
    assert len({tuple(t[0, :8].tolist()) for t in matrices}) == len(matrices)
    assert all((t == 1).all() for name, t in tensors.items() if name.endswith("norm.weight"))

    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert main(["tiny-model", str(tmp_path)]) == 2
    assert "not an empty directory" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_fp8_weights_round_the_bf16_ones_and_give_each_rank_whole_blocks(tmp_path):
    plain = load_file(write_tiny_model(tmp_path / "bf16", "glm", heads=8) / "model.safetensors")
    fp8 = tmp_path / "fp8"
    assert (
        main(["tiny-model", str(fp8), "--arch", "glm", "--heads", "8", "--fp8", "--tp", "4"]) == 0
    )
    stored, read = load_file(fp8 / "model.safetensors"), read_weights(fp8)
    assert read.keys() == plain.keys()
    name = "model.layers.1.self_attn.kv_a_proj_with_mqa.weight"
    codes, scales = stored[name], stored[f"{name}_scale_inv"]
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 8))
    assert len(scales.unique()) >= 3
    assert torch.equal(
        read[name][512:, 128:256].float(), codes[512:, 128:256].float() * scales[4, 1]
    )
    assert 0.01 < (read[name] - plain[name]).float().norm() / plain[name].float().norm() < 0.04
    assert stored["model.layers.1.mlp.experts.0.up_proj.weight"].shape == (4 * 128, 1024)
    for kept in ("mlp.gate", "self_attn.indexer.weights_proj", "eh_proj"):
        assert stored[f"model.layers.2.{kept}.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "not by 3"),
        ("--tp 8 --heads 12", "8 ranks cannot share 12 heads"),
        ("--tp 8 --heads 8 --fp8", "even count of heads"),
        ("--arch v4 --fp8", "cannot be changed"),
        ("--arch v4.1 --heads 8 --tp 2", "whole groups of 8 heads"),
        ("--arch glm-flash --fp8", "cannot be changed"),
    ],
)
def test_a_model_that_could_not_be_served_is_not_written(flags, message, tmp_path, capsys):
    assert main(["tiny-model", str(tmp_path / "model"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["new", "."])
def test_a_write_that_runs_out_of_room_is_named_and_undone(name, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        assert main(["tiny-model", str(tmp_path / name), "--heads", "2"]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

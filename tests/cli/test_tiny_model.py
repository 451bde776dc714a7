import pytest
from safetensors.torch import load_file

from nsa_plugin.cli import main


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

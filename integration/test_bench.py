"""`nsa-plugin bench` with transformers' config loader, and with real servers."""

import json
import subprocess
import sys

import pytest

from nsa_plugin.bench.models import BUILT_IN, load_config


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_directory_or_its_config_file_is_read(name, tmp_path):
    text = json.dumps(BUILT_IN["glm"] | {"note": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding="utf-8", newline="\r\n")
    assert load_config(str(tmp_path / name)).items() >= BUILT_IN["glm"].items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (b"[]", "not a model config"),
        ("{}".encode("utf-8-sig"), "BOM"),
        ("{}".encode("utf-16"), "utf-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_config(str(tmp_path))


@pytest.mark.gpu
def test_a_shallow_rank_is_served_timed_and_traced():
    loads = "--layers 4 --first-token 8K --rounds 1x8K 8x3000 --runs 2 --kernels --json"
    flags = "--max-total-tokens 65536 --mem-fraction-static 0.9 --cuda-graph-bs-prefill 64 2048"
    command = [sys.executable, "-m", "nsa_plugin", "bench", "v32", *f"{loads} -- {flags}".split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    stock, plugin, fast = json.loads(result.stdout)["results"].values()
    assert "fused replay metadata" in plugin["active"] and not stock["active"]
    assert plugin["round_ms"].keys() == {"1x8K", "8x3000"}
    for kernels in plugin["kernels"].values():
        assert any("mqa_logits" in kernel["kernel"] for kernel in kernels)
    traced = {kernel["kernel"] for kernels in fast["kernels"].values() for kernel in kernels}
    assert traced >= {"masked_kernel", "sparse_mla_kernel", "topk_kernel", "_index_keys_kernel"}

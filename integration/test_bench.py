"""`nsa-plugin bench` with transformers' config loader, and with real servers."""

import json
import subprocess
import sys

import pytest
import torch
from sglang.srt.configs.model_config import ModelConfig, dsa_layer_skips_topk
from transformers import AutoTokenizer

from nsa_plugin.bench import rank
from nsa_plugin.bench.handshake import PADDED
from nsa_plugin.bench.models import BUILT_IN, load_config
from nsa_plugin.bench.prompts import read_tokens
from nsa_plugin.testing.server import TINY, Server, dp_attention
from nsa_plugin.testing.tiny_model import write_tiny_model

LOOK_AT_A_WORKER = """
import argparse, json, multiprocessing, os, sys

def look():
    from sglang.srt.distributed.device_communicators import triton_symm_mem_ag
    from sglang.srt.entrypoints import engine
    from sglang.srt.managers import data_parallel_controller
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args()
    assert flags.tp_size == 2 and flags.disable_custom_all_reduce
    for module in (engine, data_parallel_controller):
        with module.maybe_reindex_device_id(1) as gpu:
            assert gpu == 0
    assert triton_symm_mem_ag.MultimemAllGatherer(max_tokens=8, enabled=True)._state is None
    print("host", os.environ["NCCL_HOSTID"])

if __name__ == "__main__":
    print("host", os.environ["NCCL_HOSTID"])
    code = "import look; look.look()"
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {}))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


def test_ranks_that_share_a_gpu_get_the_first_one_and_a_host_each(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "look.py").write_text(LOOK_AT_A_WORKER)
    flags = f"--tp-size 2 {dp_attention(2)}"
    with Server(tmp_path, tmp_path / "log", flags, launcher=("-m", "look")) as server:
        assert server.process.wait() == 0, server.output()[-4000:]
    assert len({line for line in server.output().splitlines() if line.startswith("host")}) == 2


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


def test_sglang_finds_21_indexers_in_a_rank_of_glm_5_3(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(rank.split(BUILT_IN["glm-5.3"], 8)))
    model = ModelConfig(str(tmp_path))
    selecting = [i for i in range(78) if not dsa_layer_skips_topk(model.hf_config, i)]
    assert selecting == [0, 1, *range(2, 78, 4)] and len(selecting) == 21
    assert (model.num_attention_heads, model.context_len) == (8, 2**20)


def test_prompts_from_text_go_through_the_models_tokenizer(tmp_path):
    model, text = write_tiny_model(tmp_path / "model", heads=2), "Sparse attention, 模型"
    (tmp_path / "text").write_text(text, encoding="utf-8")
    tokens = read_tokens(tmp_path / "text", model, 4096)
    assert AutoTokenizer.from_pretrained(model).decode(tokens) == text
    with pytest.raises(ValueError, match="need the model's directory"):
        read_tokens(tmp_path / "text", None, 4096)


def bench(arguments):
    command = [sys.executable, "-m", "nsa_plugin", "bench", "--json", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout)


@pytest.mark.gpu
def test_real_ranks_are_timed_and_the_fast_path_is_near_stock(tmp_path):
    model = write_tiny_model(tmp_path / "model", heads=32)
    (tmp_path / "text").write_text(" ".join(str(i * i) for i in range(4000)))
    loads = f"--prompts {tmp_path}/text --first-token 9000 --rounds 2x3000 --runs 1"
    report = bench(f"--real {model} --tp 2 --columns stock fast --preload {loads} -- {TINY}")
    print({column: result["logprob_distance"] for column, result in report["results"].items()})
    assert report["ranks"] == 2
    for result in report["results"].values():
        assert result["first_token_ms"]["9000"]["median"] > 0
        assert result["round_ms"]["2x3000"]["median"] > 0
        assert result["logprob_distance"].keys() == {"9000", "3000"}
    # Unrelated log-probabilities of this model are about 1.1 apart.
    for distances in report["results"]["fast"]["logprob_distance"].values():
        assert 0 < distances["prefill"]["mean"] < 0.3


@pytest.mark.gpu
def test_a_shallow_rank_is_served_timed_and_traced():
    loads = "--layers 4 --first-token 8K 32K --rounds 1x8K 8x3000 --runs 2 --kernels --preload"
    flags = "--max-total-tokens 65536 --mem-fraction-static 0.9 --cuda-graph-bs-prefill 64 2048"
    stock, plugin, fast = bench(f"v32 {loads} -- {flags}")["results"].values()
    assert fast["collectives"]["32K"]["all_gathers"] > 0 and not stock["collectives"]
    assert fast["modelled_first_token_ms"]["32K"]["split"] > 0
    assert "fused replay metadata" in plugin["active"] and not stock["active"]
    assert plugin["round_ms"].keys() == {"1x8K", "8x3000"}
    for kernels in plugin["kernels"].values():
        assert any("mqa_logits" in kernel["kernel"] for kernel in kernels)
    traced = {kernel["kernel"] for kernels in fast["kernels"].values() for kernel in kernels}
    assert traced >= {"masked_kernel", "sparse_mla_kernel", "topk_kernel", "_index_keys_kernel"}


@pytest.mark.gpu
def test_a_shallow_rank_of_v4_is_padded_and_has_gpu_times(tmp_path):
    loads = f"--tp 4 --layers 4 --first-token 8K --rounds 1x8K --runs 2 --logs {tmp_path} --preload"
    results = bench(f"v4-flash {loads}")["results"]
    assert (
        list(results) == ["stock", "plugin"] and "fused compressor" in results["plugin"]["active"]
    )
    for column, result in results.items():
        assert (tmp_path / f"{column}.log").read_text().count(f"{PADDED} 64") == 2  # and the draft
        for name, load in (("first_token_ms", "8K"), ("round_ms", "1x8K")):
            assert 0 < result[f"gpu_{name}"][load] < 1.2 * result[name][load]["median"]

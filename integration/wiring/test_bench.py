"""`nsa-plugin bench` with transformers' and SGLang's own config loaders."""

import json

import pytest
import torch
from sglang.srt.configs.model_config import ModelConfig, dsa_layer_skips_topk
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.runtime_context import get_context, get_parallel
from transformers import AutoTokenizer

from nsa_plugin.bench import caches, rank
from nsa_plugin.bench.models import BUILT_IN, load_config
from nsa_plugin.bench.prompts import read_tokens
from nsa_plugin.local_server.server import Server, dp_attention
from nsa_plugin.local_server.tiny_model import write_tiny_model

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
    tokens = read_tokens(tmp_path / "text", model, 4096, 100)
    assert AutoTokenizer.from_pretrained(model).decode(tokens) == text
    with pytest.raises(ValueError, match="need the model's directory"):
        read_tokens(tmp_path / "text", None, 4096, 100)
    chat = {"messages": [{"role": "user", "content": text}]}
    (tmp_path / "chat.jsonl").write_text(f"{json.dumps(chat)}\n" * 2)
    tokens = read_tokens(tmp_path / "chat.jsonl", model, 4096, 100)
    assert AutoTokenizer.from_pretrained(model).decode(tokens) == f"{text}\n\n" * 2


def test_a_config_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not a model config"):
        load_config(str(tmp_path))


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 576), (torch.float8_e4m3fn, 656)])
def test_a_fill_leaves_no_token_of_the_pool_empty(dtype, width):
    layout = get_parallel().override(tp_size=1, tp_rank=0, attn_tp_rank=0)
    with get_context().override_server_args(), layout:
        pool = DSATokenToKVPool(
            size=1024,
            page_size=64,
            kv_lora_rank=512,
            dtype=dtype,
            qk_rope_head_dim=64,
            layer_num=2,
            device="cpu",
            index_head_dim=128,
            enable_memory_saver=False,
            kv_cache_dim=width,
        )
    buffers = [
        each.view(torch.uint8) for each in (*pool.kv_buffer, *pool.index_k_with_scale_buffer)
    ]
    for buffer in buffers:
        buffer[2:6].random_(1, 256)
    caches.spread(pool, is_draft=False)
    assert all(len(buffer.unique(dim=0)) == len(buffer) for buffer in buffers)

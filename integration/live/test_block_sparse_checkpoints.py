"""SGLang and transformers both load the tiny MiniMax and Qwen. No GPU is needed."""

import json
import shlex

import pytest
import torch

from integration.live.block_sparse_oracle import exact_model, sparse_attentions
from integration.live.block_sparse_servers import DENSE, FOR_MINIMAX, FOR_QWEN
from integration.live.traffic import prompt
from nsa_plugin.local_server.server import eagle
from tests.processes import python

pytestmark = [pytest.mark.slow, pytest.mark.sglang("1.0.1")]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
WITH_A_DRAFT = f"{FOR_QWEN} {eagle(3)} --disable-radix-cache"
"""Without a GPU, SGLang has no prefix cache for linear layers in pages of 64."""


@pytest.mark.parametrize(
    ("tiny", "flags"), [("minimax-m3", FOR_MINIMAX), ("qwen4:8", WITH_A_DRAFT)], ids=["m3", "qwen"]
)
def test_sglang_reads_every_tensor_and_fills_every_parameter(tiny, flags, tiny_model, tmp_path):
    arguments = [
        "--model-path",
        tiny_model(tiny),
        *shlex.split(f"--attention-backend {DENSE} {flags}"),
    ]
    command = ["-m", "integration.live.loading", tmp_path / "rendezvous", 0, *arguments]
    result = python(*command, **ON_THE_CPU)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["unread"] == [] and not any(found["unfilled"].values())


@torch.no_grad()
def test_the_oracle_selects_for_qwen_as_transformers_does_row_by_row(tiny_model):
    model, masks = exact_model(tiny_model("qwen4:8")), []
    for attention in sparse_attentions(model):
        attention.indexer.block_topk = 5
        attention.indexer.register_forward_hook(lambda *call: masks.append(call))
    model(torch.tensor([prompt(63, 0)]), use_cache=False)
    assert len(masks) == 2
    for indexer, arguments, mask in masks:
        assert torch.equal(mask, type(indexer).forward(indexer, *arguments))
        assert mask[0, 0, -4:].sum(1).tolist() == [20, 21, 22, 23]

"""Hy4's float32 router, on SGLang's real gate."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.models.deepseek_v2 import MoEGate

from integration.wiring.served_fast import HIDDEN, features
from integration.wiring.test_sinks import HEADS, as_hy4
from nsa_plugin.serving.dsa.costs import MIN_ROUTER_ROWS
from nsa_plugin.serving.dsa.router import Float32Router

pytestmark = pytest.mark.sglang("1.0.1")
EXPERTS = 24


def with_a_router(arena, runner):
    as_hy4(runner)
    runner.model_config.hf_config.router_fp32 = True
    config = SimpleNamespace(
        n_routed_experts=EXPERTS, hidden_size=HIDDEN, router_fp32=True, topk_method="greedy"
    )
    with arena.device:
        runner.model.add_module("router", MoEGate(config, None))


@pytest.fixture
def products(monkeypatch, arena):
    """Return the row counts of the bfloat16 products. Torch has this form only on a GPU."""
    counts, torchs = [], torch.mm

    def mm(left, right, out_dtype):
        assert left.dtype == right.dtype == torch.bfloat16
        counts.append(len(left))
        if arena.device.type == "cuda":
            return torchs(left, right, out_dtype=out_dtype)
        return torchs(left.to(out_dtype), right.to(out_dtype))

    monkeypatch.setattr(torch, "mm", mm)
    return counts


@pytest.fixture
def router(start_fast, arena):
    served = start_fast(heads=HEADS, edit=partial(with_a_router, arena))
    assert features()[Float32Router.name] == ""
    return served.runner.model.router


@pytest.mark.parametrize("rows", [1, MIN_ROUTER_ROWS - 1, MIN_ROUTER_ROWS])
def test_the_logits_are_near_float64s_and_follow_new_weights(rows, router, products, arena):
    hidden = arena.normal(rows, HIDDEN).bfloat16().to(arena.device)
    for _ in range(2):
        router.weight.data.copy_(arena.normal(EXPERTS, HIDDEN))
        logits, expected = router(hidden, None), hidden.double() @ router.weight.double().T
        assert logits.dtype == torch.float32
        assert (logits - expected).norm() < 1e-6 * expected.norm()
    assert products == [rows] * 2 * (rows >= MIN_ROUTER_ROWS)


def test_no_bit_of_a_weight_is_lost(router, products, arena):
    router.weight.data.copy_(arena.normal(EXPERTS, HIDDEN) * arena.normal(HIDDEN).mul(8).exp())
    channels = torch.arange(MIN_ROUTER_ROWS, device=arena.device) % HIDDEN
    one_hot = torch.nn.functional.one_hot(channels).bfloat16()
    assert torch.equal(router(one_hot), router.weight.T[channels])
    assert products == [MIN_ROUTER_ROWS]

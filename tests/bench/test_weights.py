import pytest
import torch

from nsa_plugin.bench import weights
from nsa_plugin.bench.weights import fill_weights


def test_filled_weights_keep_the_scale_of_what_passes_through_them():
    model = torch.nn.Module()
    model.plain, model.norm = torch.nn.Linear(512, 256), torch.nn.LayerNorm(512)
    fill_weights(model)
    x = model.norm(torch.randn(64, 512))
    for output in (x, model.plain(x)):
        assert output.std().item() == pytest.approx(1, abs=0.05)


def test_fp8_matrices_keep_it_with_scales_that_are_powers_of_two():
    model = torch.nn.Module()
    model.register_buffer("w13_weight", torch.zeros(2, 256, 1280, dtype=torch.float8_e4m3fn))
    model.register_buffer("w13_weight_scale_inv", torch.zeros(2, 2, 10))
    fill_weights(model)
    assert model.w13_weight_scale_inv.unique().tolist() == [1 / 32]
    experts = model.w13_weight.float() / 32
    assert 0.7 < (torch.randn(64, 1280) @ experts[0].T).std() < 1.42
    assert not torch.equal(*experts)


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.float32])
def test_fp4_experts_keep_it_to_within_a_power_of_two(scale_type):
    model = torch.nn.Module()
    model.register_buffer("w2_weight", torch.zeros(2, 256, 144, dtype=torch.int8))
    model.register_buffer("w2_weight_scale_inv", torch.ones(2, 256, 9).to(scale_type))
    fill_weights(model)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = model.w2_weight.view(torch.uint8).long()
    codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(2)
    scales = model.w2_weight_scale_inv.float().repeat_interleave(32, dim=-1)
    experts = torch.cat([magnitudes, -magnitudes])[codes] * scales
    assert 0.7 < (torch.randn(64, 288) @ experts[0].T).std() < 1.42
    assert abs(experts.mean()) < 0.01 * experts.std()


def test_an_engram_table_is_filled_in_parts_and_a_table_of_experts_is_left(monkeypatch):
    monkeypatch.setattr(weights, "_VALUES_AT_ONCE", 1000)
    table = torch.nn.Module()
    table.register_buffer("weight", torch.zeros(100, 256, dtype=torch.float8_e4m3fn))
    table.register_buffer("scale", torch.full((100, 8), 255).byte().view(torch.float8_e8m0fnu))
    table.register_buffer("tid2eid", torch.arange(6, dtype=torch.int32).view(2, 3))
    fill_weights(table)
    rows = table.weight.float() * table.scale.float().repeat_interleave(32, dim=-1)
    assert rows.std().item() == pytest.approx(1, abs=0.05) and len(rows.unique(dim=0)) == 100
    assert table.tid2eid.flatten().tolist() == list(range(6))


def test_a_norm_that_adds_one_to_its_weight_gets_a_gain_of_one():
    model = torch.nn.Module()
    model.plain = torch.nn.RMSNorm(8)
    model.gemma = type("GemmaRMSNorm", (torch.nn.RMSNorm,), {})(8)
    fill_weights(model)
    assert (model.plain.weight.tolist(), model.gemma.weight.tolist()) == ([1] * 8, [0] * 8)

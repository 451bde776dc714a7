import pytest
import torch

from nsa_plugin.bench.launcher import fill_weights


def test_filled_weights_keep_the_scale_of_what_passes_through_them():
    model = torch.nn.Module()
    model.plain, model.norm = torch.nn.Linear(512, 256), torch.nn.LayerNorm(512)
    model.register_buffer("w13_weight", torch.zeros(2, 256, 512, dtype=torch.float8_e4m3fn))
    model.register_buffer("w13_weight_scale_inv", torch.zeros(2, 2, 4))
    fill_weights(model)
    x = model.norm(torch.randn(64, 512))
    experts = model.w13_weight.float() * model.w13_weight_scale_inv[0, 0, 0]
    for output in (x, model.plain(x), x @ experts[0].T):
        assert output.std().item() == pytest.approx(1, abs=0.05)
    assert not torch.equal(*experts)

"""SGLang's whole layer of FP4 experts, with our product in the place of Marlin's."""

from functools import partial

import pytest
import torch

from nsa_plugin.reference.invariant import in_marlins_layout
from nsa_plugin.serving.invariant import fp4_experts
from nsa_plugin.serving.stock import changes

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("0.5.23")]
EXPERTS, CHOICES, HIDDEN, WIDTH, ROWS = 256, 6, 4096, 256, 600


def random_weights(columns, depth, device):
    codes = torch.randint(16, (EXPERTS, columns, depth), dtype=torch.uint8, device=device)
    exponents = torch.randint(117, 121, (EXPERTS, columns, depth // 32), device=device).byte()
    words, scales = in_marlins_layout(codes, exponents)
    return words, scales.view(torch.float8_e8m0fnu)


def test_the_layer_is_marlins_up_to_rounding_but_does_not_follow_the_batch(device):
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe

    torch.manual_seed(0)
    up, up_scales = random_weights(2 * WIDTH, HIDDEN, device)
    down, down_scales = random_weights(HIDDEN, WIDTH, device)
    x = torch.randn(ROWS, HIDDEN, device=device).bfloat16()
    gains, choices = torch.rand(ROWS, EXPERTS, device=device).topk(CHOICES)
    gains *= torch.rand_like(gains)

    def run():
        weights, options = (up, down, up_scales, down_scales), {"num_bits": 4, "clamp_limit": 10.0}
        return [
            fused_marlin_moe(x[:n], *weights, x[:n], gains[:n], choices[:n].int(), **options)
            for n in (ROWS, 200, 40, 4, 1)
        ]

    def follows_the_batch(results):
        return any(not torch.equal(each, results[0][: len(each)]) for each in results)

    marlins, product = run(), fp4_experts._PRODUCT
    with changes.replaced(product, partial(fp4_experts._product, None)):
        ours = run()
    error = float((ours[0] - marlins[0]).float().norm() / marlins[0].float().norm())
    print(f"the relative distance from Marlin's result is {error}")
    assert error < 2**-7
    assert not follows_the_batch(ours)
    assert follows_the_batch(marlins)
    assert fp4_experts.is_layout_known(device)

"""What the cases of the invariant ops leave out: real sizes on a GPU, and refusals."""

import pytest
import torch

from nsa_plugin.check.cases.invariant import Experts, Fp8Product, Norm, Product
from nsa_plugin.kernels.invariant.fp4_experts import invariant_fp4_experts
from nsa_plugin.kernels.invariant.fp4_portable import Routes
from nsa_plugin.kernels.invariant.matmul import invariant_fp8_matmul, invariant_matmul
from nsa_plugin.kernels.invariant.norm import invariant_rms_norm

REAL_SIZES = {
    "the router": (invariant_matmul, Product(8200, 256, 7168, dtype=torch.float32)),
    "a float32 router": (
        invariant_matmul,
        Product(8200, 256, 6144, dtype=torch.float32, input_dtype=torch.float32),
    ),
    "the head": (invariant_matmul, Product(130, 16160, 7168)),
    "absorbing": (invariant_matmul, Product(1000, 512, 192, matrices=64)),
    "V4.1's projection": (invariant_fp8_matmul, Fp8Product(2000, 1792, 5120, 32)),
    "V4-Flash's experts": (invariant_fp4_experts, Experts(300, 512, 4096, 64, 6)),
    "V4.1's experts": (invariant_fp4_experts, Experts(120, 5120, 320, 32, 1, has_gains=True)),
    "the norm": (invariant_rms_norm, Norm(4000, 6144, has_residual=True)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_SIZES)
def test_rows_of_a_real_size_have_the_same_bits_in_any_batch(name, arena):
    kernel, case = REAL_SIZES[name]
    case(kernel, arena)


def test_a_product_may_not_overwrite_its_input(device):
    x = torch.ones(1, 4, 64, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match="out shares memory with x"):
        invariant_matmul(x, x.new_ones(1, 64, 64), x)
    assert (x == 1).all()


def test_a_norm_refuses_rows_that_would_be_summed_in_another_order(device):
    x = torch.ones(2, 68, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match="x must have rows aligned to 16 bytes"):
        invariant_rms_norm(x[:, :64], x[0, :64], 1e-6)


@pytest.mark.parametrize(
    ("columns", "routes", "block", "cause"),
    [
        (96, 4, 8, "multiples of 64"),
        (64, 5, 8, "equally many routes"),
        (64, 4, 12, "multiple of 8"),
    ],
)
def test_experts_refuse_shapes_that_the_kernel_would_overrun(columns, routes, block, cause, device):
    x = torch.ones(2, 64, dtype=torch.bfloat16, device=device)
    words, ints = x.new_zeros(1, 4, 2 * columns).int(), x.new_zeros(24).int()
    scales, out = x.new_zeros(1, 2, columns).byte(), x.new_ones(routes, columns)
    with pytest.raises(ValueError, match=cause):
        invariant_fp4_experts(x, words, scales, Routes(ints, ints, ints, block), None, out)

"""Every op refuses a bad argument with a ValueError, and not with its compiler's error."""

import contextlib
import inspect
import math

import pytest
import torch

from nsa_plugin.kernels import merge_parts, pack_queries
from nsa_plugin.kernels.registry import OPS


class Called(BaseException):
    """It carries a case's arguments out of the case."""


def good_arguments(op, device):
    def stop(*args, **kwargs):
        raise Called(inspect.signature(op.kernel()).bind(*args, **kwargs))

    with pytest.raises(Called) as caught:
        op.cases()[0].run(stop, device)
    (bound,) = caught.value.args
    bound.apply_defaults()
    return bound


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.needs_flashinfer])
def test_no_argument_takes_a_meaningless_value(name, device):
    bound, accepted = good_arguments(OPS[name], device), []
    for argument, good in dict(bound.arguments).items():
        if good is None or isinstance(good, bool):
            continue
        for bad in ("x", math.nan, math.inf, -1) if isinstance(good, (int, float)) else ("x",):
            bound.arguments[argument] = bad
            with contextlib.suppress(ValueError):
                OPS[name].kernel()(*bound.args, **bound.kwargs)
                accepted.append((argument, bad))
        bound.arguments[argument] = good
    assert not accepted


def ones(device, *shape):
    return torch.ones(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("base", [1, 0.5, 0, math.nan])
def test_a_logarithms_base_is_above_1(base, device):
    values, out = ones(device, 4, 4, 512) * 2, ones(device, 1, 4, 512)
    with pytest.raises(ValueError, match="base must be"):
        merge_parts(values, ones(device, 4, 4).float(), base, out)
    assert (out == 1).all()


@pytest.mark.parametrize(("latent", "rope"), [(48, 64), (512, 48), (0, 64), (2**18, 0)])
def test_the_widths_of_packed_queries_are_powers_of_two(latent, rope, device):
    with pytest.raises(ValueError, match=f"powers of two up to 4096, got {latent} and {rope}"):
        pack_queries(ones(device, 2, 2, latent), ones(device, 2, 2, rope), 2)

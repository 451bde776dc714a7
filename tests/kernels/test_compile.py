import pytest

from nsa_plugin.kernels.registry import device_kernels
from tests.processes import python


@pytest.mark.slow
def test_every_kernel_compiles_for_hopper():
    result = python("-m", "tests.kernels.compile_for_hopper")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == device_kernels()

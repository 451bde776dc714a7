from pathlib import Path

import pytest

from nsa_plugin.kernels.registry import device_kernels
from tests.processes import python


@pytest.mark.slow
def test_every_kernel_compiles_for_hopper():
    result = python(Path(__file__).parent / "compile_for_hopper.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == device_kernels()

"""compute-sanitizer over every kernel, on the conformance cases."""

import os
import re
import subprocess
import sys

import pytest

from nsa_plugin.kernels.registry import OPS, device_kernels

pytestmark = pytest.mark.gpu
EVERY_CASE = """
from nsa_plugin.kernels.registry import OPS
op = OPS["{op}"]
for case in op.cases():
    case.run(op.kernel(), "cuda")
print("ran", len(op.cases()), "cases")
"""
OVERRUN = """
import torch
from nsa_plugin.kernels.select.slots import _slots_kernel
row = torch.zeros(512, dtype=torch.int32, device="cuda")
_slots_kernel[(2,)](row, row, None, row, 1, 512, 512, 512, 512, 64)
torch.cuda.synchronize()
"""


def sanitize(tool, code):
    only_ours = f"--kernel-name=regex=^({'|'.join(device_kernels())})$"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", only_ours]
    return subprocess.run(
        [*command, "--report-api-errors=no", sys.executable, "-c", code],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # one allocation a tensor
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool, op):
    result = sanitize(tool, EVERY_CASE.format(op=op))
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert re.search(r"ran [1-9]\d* cases\n.*SUMMARY: 0 (errors|hazards)", result.stdout, re.DOTALL)


def test_the_sanitizer_does_watch_our_kernels():
    assert re.search(r"Invalid __global__.*\n.*_slots_kernel", sanitize("memcheck", OVERRUN).stdout)

"""compute-sanitizer over every kernel, on the conformance cases."""

import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu
KERNELS = "build|copy|plan|compress|gather|slots|fold|merge|reduce|write"
EVERY_CASE = """
from nsa_plugin.verify.cases import CASES, our_kernel
for case in CASES:
    case.run(our_kernel(case.op), "cuda")
print("ran", len(CASES), "cases")
"""


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool):
    only_ours = f"--kernel-name=regex=^_({KERNELS})_kernel$"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", only_ours]
    result = subprocess.run(
        [*command, "--report-api-errors=no", sys.executable, "-c", EVERY_CASE],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # one allocation a tensor
        capture_output=True,
        text=True,
    )
    print(result.stdout[-3000:])
    assert result.returncode == 0, result.stderr[-3000:]
    assert re.search(r"ran \d+ cases\n.*SUMMARY: 0 (errors|hazards)", result.stdout, re.DOTALL)

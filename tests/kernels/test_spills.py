"""The CUDA kernels keep their values in registers. A spill shows in the cubin as a stack frame."""

import re
import subprocess

import pytest
import triton

from nsa_plugin.kernels.common import arguments, cuda
from tests.kernels.cuda_variants import cuda_variants

pytestmark = pytest.mark.slow
VARIANTS = {
    " ".join([source.path.stem, *(f"{k}={v}" for k, v in macros.items())]): (source, macros)
    for source, macros in cuda_variants()
}
ALLOWED_BYTES = {"union_kernel": 32, "by_block_kernel": 32, "by_row_kernel": 32}
"""The first two spill a little so that several blocks fit an SM. The third does only for 16 heads
of 256 FP8 channels, which need every register that a thread can have."""
ALLOWED_BYTES["best_blocks_kernel"] = 16
"""A thread has 64 registers. NVRTC 13.2 fits this kernel in them, but not every release does."""
CROWDED = """
struct Arguments { volatile float* data; };
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(Arguments a) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = a.data[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) a.data[63 - i] = held[i];
}
"""
"""It holds 64 values at once, and its launch bounds leave it 32 registers."""


def stack_bytes(cubin, directory):
    """Return the size of each kernel's stack frame, by name."""
    (directory / "cubin").write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", directory / "cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", usage)
    return {name: int(size) for name, size in found}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_spills_no_more_than_allowed_and_has_line_numbers(name, tmp_path):
    source, macros = VARIANTS[name]
    cubin = cuda.compile_for_hopper(source, **macros)
    stacks = stack_bytes(cubin, tmp_path)
    assert stacks
    for kernel, size in stacks.items():
        assert size <= ALLOWED_BYTES.get(kernel, 0), f"{kernel} spills {size} bytes"
    assert b".debug_line" in cubin and source.path.name.encode() in cubin


def test_a_kernel_that_must_spill_is_noticed(tmp_path):
    (tmp_path / "crowded.cu").write_text(CROWDED)
    source = cuda.Source(tmp_path / "crowded.cu", arguments.structure(data=arguments.POINTER), dict)
    assert stack_bytes(cuda.compile_for_hopper(source), tmp_path)["crowded"] >= 32 * 4

"""A launch must be able to run beside a kernel that spins until that launch is done."""

import time

import pytest
import torch

from nsa_plugin.kernels.attention import sparse_mla
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.select import topk

HELD, ROWS, TOKENS = 32, 5, 2048
SPINNER = """
struct Arguments { int* states; int* release; };
extern "C" __global__ void spin(Arguments a) {
  volatile int* state = a.states + blockIdx.x;
  *state = 1;
  __threadfence_system();
  for (int naps = 0; naps < 4000 && !*(volatile int*)a.release; ++naps) __nanosleep(500000);
  *state = *(volatile int*)a.release ? 2 : 3;
}
"""
"""Each block fills an SM's shared memory, and gives up after about two seconds."""
RELEASED = 2
Arguments = arguments.structure(states=arguments.POINTER, release=arguments.POINTER)


@pytest.fixture
def spinner(tmp_path):
    (tmp_path / "spin.cu").write_text(SPINNER)
    return cuda.compile_for_hopper(cuda.Source(tmp_path / "spin.cu", Arguments, dict))


@pytest.fixture
def expect_held(monkeypatch):
    def forget_plans():
        for module in (sparse_mla, topk):
            module.choose_plan.cache_clear()

    def expect_held(count):
        cuda.expect_held_sms(count)
        forget_plans()

    monkeypatch.setattr(cuda, "_held_sms", 0)
    yield expect_held
    forget_plans()


def runs_beside(spinner, device):
    """Whether a small decode step's top-k and attention end while the spinner waits for them."""
    cache = torch.randn(TOKENS, 576, device=device).bfloat16()
    q_nope, q_rope = cache[: ROWS * 8].view(ROWS, 8, 576).split([512, 64], 2)
    scores = torch.randn(ROWS, TOKENS, device=device)
    lengths = torch.full((ROWS,), TOKENS, dtype=torch.int32, device=device)
    slots, release = lengths.new_empty(ROWS, TOKENS), lengths.new_empty(1)
    out = torch.empty_like(q_nope, memory_format=torch.contiguous_format)

    def step():
        topk.select_topk(scores, lengths, TOKENS, out=slots)
        sparse_mla.sparse_mla_attention(q_nope, q_rope, cache, slots, 0.1, out=out)
        release.fill_(1)

    step()  # loading a kernel would wait for the spinner too
    release.zero_()
    kernel = cuda.CudaKernel(spinner, "spin", device)
    states = torch.zeros(HELD, dtype=torch.int32).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        packed = Arguments(states=states.data_ptr(), release=release.data_ptr())
        kernel.launch((HELD, 1, 1), 32, [packed], shared_bytes=220 * 1024)
    while not states.all():
        time.sleep(0.001)
    step()
    torch.cuda.synchronize()
    return bool((states == RELEASED).all())


@pytest.mark.gpu
def test_clusters_that_expect_held_sms_run_beside_them(spinner, expect_held, device):
    is_wide = sparse_mla.choose_plan(ROWS, 8, False, None, device).splits == 16
    ran_unwarned = runs_beside(spinner, device)
    expect_held(HELD)
    assert runs_beside(spinner, device)
    assert not (is_wide and ran_unwarned), "the spinner must stop clusters of 16"

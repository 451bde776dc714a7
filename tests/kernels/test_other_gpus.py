"""Launches follow the GPU's limits, and the source follows the compiler's."""

from unittest.mock import Mock

import pytest
import torch

from nsa_plugin.kernels.attention import sparse_mla
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.select import topk


@pytest.fixture
def gpu(monkeypatch):
    """Return a function that makes the driver report these limits."""

    def report(sms, widest_cluster):
        kernel = object.__new__(cuda.CudaKernel)
        kernel._device, kernel._function = torch.device("cpu"), None
        monkeypatch.setattr(cuda, "_bind_context", Mock())
        monkeypatch.setattr(cuda, "sms", Mock(return_value=sms))
        answer = Mock(return_value=(0, widest_cluster))
        monkeypatch.setattr(cuda.driver, "cuOccupancyMaxPotentialClusterSize", answer)
        for module in (sparse_mla, topk):
            monkeypatch.setattr(module, "load", Mock(return_value=kernel))
        return object()  # a new key for the plans' caches

    return report


@pytest.mark.parametrize("fp8", [False, True])
def test_an_h20_gets_clusters_that_fit_and_the_same_fixed_splits(fp8, gpu):
    for limits, widest in (((132, 16), 16), ((78, 10), 8)):
        device = gpu(*limits)
        for given, expected in ((None, widest), (16, widest), (8, 8)):
            assert sparse_mla.choose_plan(1, 16, fp8, given, device).splits == expected
        fixed = {sparse_mla.choose_plan(rows, 16, fp8, 8, device).splits for rows in range(1, 300)}
        assert fixed == {8}


def test_fewer_sms_fill_with_fewer_rows(gpu):
    assert sparse_mla.choose_plan(20, 16, False, None, gpu(132, 16)).splits == 8
    assert sparse_mla.choose_plan(20, 16, False, None, gpu(78, 10)).splits == 4


def test_the_topk_takes_the_widest_cluster_that_fits(gpu):
    assert topk.choose_plan(1, None, gpu(78, 10)).blocks == 8
    assert topk.choose_plan(1, None, gpu(32, 6)).blocks == 4


@pytest.mark.parametrize(("limits", "widest"), [((132, 16), 8), ((78, 10), 4), ((32, 6), 1)])
def test_clusters_fit_beside_32_held_sms(limits, widest, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_held_sms", 32)
    device = gpu(*limits)
    assert sparse_mla.choose_plan(1, 16, True, None, device).splits == widest
    assert topk.choose_plan(1, None, device).blocks == widest
    fixed = {sparse_mla.choose_plan(rows, 16, True, 8, device).splits for rows in range(1, 300)}
    assert fixed == {widest}


@pytest.mark.gpu
def test_the_driver_allows_at_least_the_portable_cluster(device):
    assert sparse_mla.choose_plan(1, 16, True, 16, device).splits in (8, 16)


def compile_with(version, path, monkeypatch):
    """The newer instruction is misspelled here, so that any compiler refuses it."""
    monkeypatch.setattr(cuda.nvrtc, "nvrtcVersion", lambda: (0, *version))
    header = (sparse_mla.SOURCE.path.parents[1] / "common/hopper.cuh").read_text()
    toy = 'struct Arguments { int n; }; extern "C" __global__ void toy() { cluster_share(); }\n'
    path.write_text(header.replace("sync_restrict", "unknown") + toy)
    return cuda.compile_for_hopper(cuda.Source(path, arguments.structure(n=arguments.INT32), dict))


def test_an_older_compiler_gets_no_instruction_that_it_lacks(tmp_path, monkeypatch):
    assert b".text.toy" in compile_with((12, 6), tmp_path / "old.cu", monkeypatch)
    with pytest.raises(RuntimeError, match="cannot compile"):
        compile_with((12, 8), tmp_path / "new.cu", monkeypatch)


def test_a_compiler_that_is_too_old_is_named(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match=r"need NVRTC 12\.6 or newer, got 12\.4"):
        compile_with((12, 4), tmp_path / "toy.cu", monkeypatch)

"""Shared by tests/ and integration/. Nothing is skipped: GPU tests are deselected without one."""

import os

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40 if HAS_GPU else 12
)
settings.load_profile("seeded")


def pytest_configure():
    if not HAS_GPU:
        from tests.interpreter import skip_redundant_work

        skip_redundant_work()
        torch.set_num_threads(1)  # each worker has one core, and a second thread only spins


def pytest_collection_modifyitems(config, items):
    if not HAS_GPU:
        config.hook.pytest_deselected(items=[item for item in items if "gpu" in item.keywords])
        items[:] = [item for item in items if "gpu" not in item.keywords]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def arena(device):
    from nsa_plugin.check.arena import Arena

    arena = Arena(device)
    yield arena
    arena.check()


@pytest.fixture
def captured():
    """Return a function that warms a callable up and captures it in a CUDA graph."""

    def capture(call):
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph

    return capture


@pytest.fixture
def compiles(monkeypatch):
    """Return a list that grows by the name of each kernel that Triton compiles or loads."""
    import triton

    names = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: names.append(fn.name)
    )
    return names

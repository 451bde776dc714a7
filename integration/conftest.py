import contextlib
import os
import re
from pathlib import Path

import filelock
import pytest

from integration.served import start, watcher  # noqa: F401 (fixtures)
from nsa_plugin.testing.server import Server
from nsa_plugin.testing.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, worker_id):
    """Return a function that gives an architecture's checkpoint, written once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def get(arch):
        with filelock.FileLock(root / f"{arch}.lock"):
            return root / arch if (root / arch).exists() else write_tiny_model(root / arch, arch)

    return get


@pytest.fixture
def serve(tiny_model, tmp_path, request):
    """Return a function that starts a server with the probe. Logs stay in pytest's directory."""
    path = os.pathsep.join([str(Path(__file__).parent / "probe"), os.environ.get("PYTHONPATH", "")])
    servers = []
    with contextlib.ExitStack() as stack:

        def start(backend, flags, arch="v32", launcher=("-m", "sglang.launch_server"), **env):
            name = re.sub(r"\W+", "-", f"{request.node.name} {len(servers)} {backend}")
            env |= {"PYTHONPATH": path, "NSA_PLUGIN_DUMP_DIR": str(tmp_path)}
            flags = f"--attention-backend {backend} {flags}"
            servers.append(Server(tiny_model(arch), tmp_path / f"{name}.log", flags, env, launcher))
            return stack.enter_context(servers[-1])

        yield start

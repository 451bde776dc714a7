import contextlib
import os
import re
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
from packaging.version import Version

from nsa_plugin.local_server.server import TINY, Server
from nsa_plugin.local_server.tiny_model import write_tiny_model

LAUNCHER = ("-m", "sglang.launch_server")


def pytest_collection_modifyitems(config, items):
    def is_too_new(item):
        needed = item.get_closest_marker("sglang")
        return needed and Version(version("sglang")) < Version(needed.args[0])

    config.hook.pytest_deselected(items=list(filter(is_too_new, items)))
    items[:] = [item for item in items if not is_too_new(item)]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, worker_id):
    """Return a function that gives a checkpoint, written once for all workers.

    It takes an architecture, or with a count of heads "v32:16", or with FP8 weights "v32:16:fp8".
    A fourth part is the count of ranks, as in "qwen4:::2".
    """
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def get(name, seed=0):
        arch, heads, fp8, tp = f"{name}:::".split(":")[:4]
        path = root / f"{arch}{heads}{fp8}{tp and f'-tp{tp}'}-{seed}"
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                write_tiny_model(path, arch, seed, int(heads or 0), bool(fp8), int(tp or 1))
        return path

    return get


@pytest.fixture
def serve(tiny_model, tmp_path, request):
    """Return a function that starts a server with the probe. Logs stay in pytest's directory.

    Its `arch` is a name for `tiny_model`, or a checkpoint's directory.
    """
    path = os.pathsep.join([str(Path(__file__).parent / "probe"), os.environ.get("PYTHONPATH", "")])
    servers = []
    with contextlib.ExitStack() as stack:

        def start(backend, flags, arch="v32", launcher=LAUNCHER, base_flags=TINY, **env):
            name = re.sub(r"\W+", "-", f"{request.node.name} {len(servers)} {backend}")
            env |= {"PYTHONPATH": path, "NSA_PLUGIN_DUMP_DIR": str(tmp_path)}
            flags = f"--attention-backend {backend} {flags}"
            model = arch if isinstance(arch, Path) else tiny_model(arch)
            log = tmp_path / f"{name}.log"
            servers.append(Server(model, log, flags, env, launcher, base_flags))
            return stack.enter_context(servers[-1])

        yield start


@pytest.fixture
def switches(tmp_path):
    """Return the probe's file of switches. Its `env` is what a server needs to read it."""
    path = tmp_path / "switches"
    path.write_text("")
    return SimpleNamespace(env={"PROBE_SWITCHES": str(path)}, set=path.write_text)

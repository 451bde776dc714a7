import argparse
import json
import os
import pickle

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from integration.wiring.prefill_layer import start_layer  # noqa: F401 (fixture)
from integration.wiring.scoring import scoring  # noqa: F401 (fixture)
from integration.wiring.served import hopper, start, watcher  # noqa: F401 (fixtures)
from integration.wiring.served_blocks import start_blocks  # noqa: F401 (fixture)
from integration.wiring.served_fast import route, start_fast  # noqa: F401 (fixtures)
from integration.wiring.served_flash import start_flash  # noqa: F401 (fixture)
from integration.wiring.served_v4 import start_v4  # noqa: F401 (fixture)
from integration.wiring.served_v41 import start_v41  # noqa: F401 (fixture)
from integration.wiring.v4_prefill import v4_prefill  # noqa: F401 (fixture)
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import log
from nsa_plugin.serving.graphs import default

# Their oracle is the torch code that stock runs on a CPU. On a GPU, integration/live has them.
collect_ignore = (
    ["test_block_sparse.py", "test_block_sparse_split.py"] if torch.cuda.is_available() else []
)


@pytest.fixture
def resolve(hopper, tmp_path, monkeypatch):  # noqa: F811 (fixture)
    """Return a function from command-line flags to the resolved arguments."""
    load_plugins()
    log.warn_once.cache_clear()
    monkeypatch.setattr(os, "environ", os.environ.copy())  # resolving sets variables

    def resolve(flags, config=CONFIGS["v32"]):
        model = tmp_path / config["model_type"]
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(config))
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        parsed = parser.parse_args(f"--model-path {model} --device cuda {flags}".split())
        server_args = ServerArgs.from_cli_args(parsed)
        getattr(server_args, "resolve_once", tuple)()
        return server_args

    return resolve


@pytest.fixture
def resolve_on_h200(resolve, monkeypatch):
    """Return a function like `resolve`, with an H200's defaults, whose result a worker received."""
    monkeypatch.setattr(default, "is_hopper", lambda device: True)
    monkeypatch.setattr("sglang.srt.utils.is_cuda", lambda: True)

    def resolve_on_h200(flags, config=CONFIGS["v32"]):
        return pickle.loads(pickle.dumps(resolve(f"--chunked-prefill-size 8192 {flags}", config)))

    return resolve_on_h200

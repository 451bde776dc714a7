"""`sglang.launch_server`, with what bench needs inside the workers.

`--load-format dummy` gives weights of a realistic scale. The variables in `handshake` turn on the
rest.
"""

from __future__ import annotations

import os
import runpy
from pathlib import Path

import torch

from nsa_plugin.bench import handshake
from nsa_plugin.bench.padding import pad_heads
from nsa_plugin.bench.watcher import Watcher
from nsa_plugin.bench.weights import fill_weights
from nsa_plugin.settings import verify_every


def fuse_projections(model: torch.nn.Module) -> None:
    """Do what MiniMax's and Qwen's loaders do last, which SGLang skips for dummy weights."""
    for module in list(model.modules()):
        for name in ("maybe_build_fused_qkv_index", "finalize_fused_in_proj"):
            if fuse := getattr(module, name, None):
                fuse()


def prepare_model(model: torch.nn.Module) -> None:
    """Finish a target or a draft that SGLang has just built."""
    fill_weights(model)
    fuse_projections(model)
    print(handshake.FILLED, flush=True)
    if ranks := os.environ.get(handshake.PAD_VARIABLE):
        print(handshake.PADDED, pad_heads(model, int(ranks)), flush=True)


def imitate_ranks() -> None:
    if ranks := os.environ.get(handshake.IMITATE_VARIABLE):
        from nsa_plugin.serving.ranks.imitation import imitate

        if verify_every():
            raise ValueError("NSA_PLUGIN_VERIFY cannot check rows that bench makes up")
        imitate(int(ranks))


def prepare_worker() -> None:
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = prepare_model
    imitate_ranks()
    if batches := os.environ.get(handshake.BATCHES_VARIABLE):
        Watcher(Path(batches)).install()
    if gate := os.environ.get(handshake.GATE_VARIABLE):
        handshake.wait_for_gate(Path(gate))


if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__mp_main__":  # the name under which each spawned worker imports this module
    prepare_worker()

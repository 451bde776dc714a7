"""`sglang.launch_server`, with `--load-format dummy` giving weights of a realistic scale.

SGLang's own dummy weights are so small that every token goes to the same few experts.
"""

from __future__ import annotations

import os
import runpy
import zlib
from pathlib import Path

import torch

from nsa_plugin.bench.handshake import (
    FILLED,
    FP4_VARIABLE,
    GATE_VARIABLE,
    PAD_VARIABLE,
    PADDED,
    wait_for_gate,
)
from nsa_plugin.bench.padding import pad_heads


@torch.no_grad()
def fill_weights(model: torch.nn.Module) -> None:
    """Give matrices variance 1 / fan-in, embeddings variance 1, gains 1 and biases 0."""
    state = {name: t for name, t in model.state_dict().items() if t.is_floating_point()}
    for name, tensor in state.items():
        scaled = name.removesuffix("_inv").removesuffix("_scale")
        if scaled != name and scaled in state:
            tensor.fill_(state[scaled].shape[-1] ** -0.5)
        elif tensor.ndim >= 2:
            carries_scale = tensor.itemsize > 1 and "embed_tokens" not in name
            deviation = tensor.shape[-1] ** -0.5 if carries_scale else 1
            seeded = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            values = torch.empty_like(tensor, dtype=torch.bfloat16)
            tensor.copy_(values.normal_(0, deviation, generator=seeded))
        else:
            tensor.fill_(not name.endswith("bias"))
    print(FILLED, flush=True)


def prepare(model: torch.nn.Module) -> None:
    """Finish a target or a draft that SGLang has just built."""
    fill_weights(model)
    if ranks := os.environ.get(PAD_VARIABLE):
        print(PADDED, pad_heads(model, int(ranks)), flush=True)


if __name__ == "__main__":
    if not os.environ.get(FP4_VARIABLE):
        os.environ.pop(FP4_VARIABLE, None)
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__mp_main__":  # the name under which each spawned worker imports this module
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = prepare
    if os.environ.get(GATE_VARIABLE):
        import sglang.srt.managers.scheduler  # noqa: F401

        wait_for_gate(Path(os.environ[GATE_VARIABLE]))

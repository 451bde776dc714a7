"""Copies of a tiny checkpoint that differ from it in one thing."""

import json
import shutil

from safetensors.torch import load_file, save_file

SINKS = ("attn_sink", "learnable_sink_param")


def with_sinks(checkpoint, copy, change):
    """`change` takes a layer's attention sinks, and returns its new ones."""
    shutil.copytree(checkpoint, copy)
    tensors = load_file(checkpoint / "model.safetensors")
    sinks = {name: change(own) for name, own in tensors.items() if name.endswith(SINKS)}
    save_file(tensors | sinks, copy / "model.safetensors", {"format": "pt"})
    return copy


def with_config(checkpoint, copy, **fields):
    shutil.copytree(checkpoint, copy)
    config = json.loads((checkpoint / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | fields))
    return copy

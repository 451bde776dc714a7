"""`nsa-plugin tiny-model`: write a small random checkpoint."""

from __future__ import annotations

from pathlib import Path

from nsa_plugin.testing.tiny_architectures import CONFIGS
from nsa_plugin.testing.tiny_model import write_tiny_model


def run(directory: Path, arch: str, seed: int, heads: int | None = None) -> int:
    write_tiny_model(directory, arch, seed, heads)
    size = (directory / "model.safetensors").stat().st_size / 2**20
    print(
        f"Wrote a {size:.0f} MiB {CONFIGS[arch]['architectures'][0]} to {directory}. Serve it with:"
    )
    experts = "SGLANG_DSV4_FP4_EXPERTS=0 " if arch == "v4" else ""
    print(f"  {experts}sglang serve --model-path {directory} --attention-backend nsa_plugin")
    return 0

"""`nsa-plugin tiny-model`: write a small random checkpoint."""

from __future__ import annotations

import shlex
from pathlib import Path

from nsa_plugin.local_server.published_features import has_fp4_experts
from nsa_plugin.local_server.published_gated import HY4_FLASH_TYPE
from nsa_plugin.local_server.tiny_model import read_config, write_tiny_model


def run(
    directory: Path, arch: str, seed: int, heads: int | None = None, fp8: bool = False, tp: int = 1
) -> int:
    write_tiny_model(directory, arch, seed, heads, fp8, tp)
    size = (directory / "model.safetensors").stat().st_size / 2**20
    config = read_config(directory)
    print(f"Wrote a {size:.0f} MiB {config['architectures'][0]} to {directory}. Serve it with:")
    is_plain_v4 = "compress_ratios" in config and not has_fp4_experts(config)
    experts = "SGLANG_DSV4_FP4_EXPERTS=0 " if is_plain_v4 else ""
    flags = f"--model-path {shlex.quote(str(directory))} --attention-backend nsa_plugin"
    if config["model_type"] == HY4_FLASH_TYPE:  # as in every line of SGLang's cookbook
        flags += " --cuda-graph-backend-prefill disabled"
    print(f"  {experts}sglang serve {flags}" + (f" --tp-size {tp}" if tp > 1 else ""))
    return 0

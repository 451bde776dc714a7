"""A small random checkpoint whose output depends on what it attends to."""

from __future__ import annotations

import itertools
import json
import string
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from nsa_plugin.testing.tiny_architectures import CONFIGS, VOCABULARY, tensor_shapes


def _tensor(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Matrices are normal with variance 1 / fan-in, gains are 1, and biases are 0.

    The compressors' positional bias has variance 4, so that mislaying it changes the output.
    """
    dtype = torch.bfloat16 if name.endswith(".weight") else torch.float32
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith((".weight", "_scale"))), dtype=dtype)
    random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    deviation = 2 if name.endswith(".ape") else shape[1] ** -0.5
    return (torch.randn(shape, generator=random) * deviation).to(dtype)


def _tokenizer() -> dict[str, Any]:
    """Pairs of letters, falling back to bytes: any text round-trips."""
    special, letters = ["<s>", "</s>"], f" {string.ascii_letters}{string.digits}"
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = list(itertools.product(letters, repeat=2))[: VOCABULARY - len(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens + list(map("".join, merges)))}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **plain}
            for index, token in enumerate(special)
        ],
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }


def write_tiny_model(
    directory: Path, arch: str = "v32", seed: int = 0, heads: int | None = None
) -> Path:
    """`heads` replaces the 64 heads, to give V3.2 or GLM the few that one rank has."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory} exists and is not an empty directory")
    config = CONFIGS[arch]
    if heads:
        if "compress_ratios" in config:
            raise ValueError("the tiny DeepSeek-V4's count of heads cannot be changed")
        config = config | {"num_attention_heads": heads, "num_key_value_heads": heads}
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {name: _tensor(name, shape, seed) for name, shape in tensor_shapes(config).items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    files = {
        "config.json": config,
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content, indent=1))
    return directory

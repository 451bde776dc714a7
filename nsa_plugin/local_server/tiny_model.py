"""A small random checkpoint whose output depends on what it attends to."""

from __future__ import annotations

import contextlib
import itertools
import json
import string
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from nsa_plugin.local_server.tiny_architectures import CONFIGS, VOCABULARY, tensor_shapes

_BLOCK = 128
_GROUP_HEADS = 8
"""DeepSeek-V4 projects its output in groups of this many heads."""
_FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [_BLOCK, _BLOCK],
}
_NEVER_QUANTISED = ("embed_tokens", "lm_head", "gate", "weights_proj", "eh_proj")
"""The matrices that the published FP8 checkpoints keep in bf16."""


def _tensor(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Matrices are normal with variance 1 / fan-in, gains are 1, and biases are 0.

    The compressors' positional bias has variance 4, so that mislaying it changes the output.
    """
    dtype = torch.bfloat16 if name.endswith(".weight") else torch.float32
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith((".weight", "_scale"))), dtype=dtype)
    random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    deviation = 2 if name.endswith((".ape", "_ape")) else shape[-1] ** -0.5
    return (torch.randn(shape, generator=random) * deviation).to(dtype)


def _with_sharper_attention(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Triple the latent. Beside linear layers, a near-even mean of 2,048 values would not show."""
    return {name: 3 * own if "kv_a_layernorm" in name else own for name, own in tensors.items()}


def _over_blocks(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Repeat each block's scale for all of its weights."""
    repeated = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return repeated[: shape[0], : shape[1]]


def _quantised(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give each block of 128 by 128 weights FP8 codes and a scale that is a power of two.

    Neighbouring blocks get 1, 2 or 4 times the least scale, so that a misplaced one shows.
    """
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or name.split(".")[-2] in _NEVER_QUANTISED:
            continue
        weights = tensor.float()
        largest = torch.nn.functional.max_pool2d(weights.abs()[None], _BLOCK, ceil_mode=True)[0]
        rows, columns = map(torch.arange, largest.shape)
        headroom = (rows[:, None] + columns) % 3
        least = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil()
        scales = (least + headroom).exp2()
        result[name] = (weights / _over_blocks(scales, weights.shape)).to(torch.float8_e4m3fn)
        result[f"{name}_scale_inv"] = scales
    return result


def read_weights(directory: Path) -> dict[str, torch.Tensor]:
    """Return a tiny model's tensors, with FP8 weights as the bf16 values that they equal."""
    tensors = load_file(directory / "model.safetensors")
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        scales = _over_blocks(tensors.pop(f"{name}_scale_inv"), tensors[name].shape)
        tensors[name] = (tensors[name].float() * scales).bfloat16()
    return tensors


def _config(arch: str, heads: int | None, fp8: bool, tp: int) -> dict[str, Any]:
    config = CONFIGS[arch]
    if "compress_ratios" in config and fp8:
        raise ValueError("the tiny DeepSeek-V4's bf16 weights cannot be changed")
    if "index_kpool" in config and fp8:
        raise ValueError("the tiny GLM-5.3-Flash's bf16 weights cannot be changed")
    if tp not in (1, 2, 4, 8):
        raise ValueError(f"a tiny model can be shared by 1, 2, 4 or 8 ranks, not by {tp}")
    if heads and "o_groups" in config:
        if heads % (_GROUP_HEADS * tp):
            raise ValueError(f"each rank of DeepSeek-V4 needs whole groups of {_GROUP_HEADS} heads")
        config = config | {"num_attention_heads": heads, "o_groups": heads // _GROUP_HEADS}
    elif heads:
        config = config | {"num_attention_heads": heads, "num_key_value_heads": heads}
        config |= {"linear_num_heads": heads} if "linear_num_heads" in config else {}
    heads = config["num_attention_heads"]
    if heads % tp:
        raise ValueError(f"{tp} ranks cannot share {heads} heads")
    if not fp8:
        return config
    if heads // tp % 2:
        raise ValueError(f"FP8 blocks need an even count of heads for each rank, not {heads // tp}")
    expert_width = max(config["moe_intermediate_size"], _BLOCK * tp)
    return config | {"quantization_config": _FP8_CONFIG, "moe_intermediate_size": expert_width}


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
    directory: Path,
    arch: str = "v32",
    seed: int = 0,
    heads: int | None = None,
    fp8: bool = False,
    tp: int = 1,
) -> Path:
    """Write the checkpoint of one of `CONFIGS`, and return its directory.

    `heads` replaces the 64 heads, and GLM-5.3-Flash's 8 linear ones. `fp8` quantises V3.2's or
    GLM's weights by blocks, as the real checkpoints' are. `tp` is the most ranks that will share
    the model. With bf16 weights any of 1, 2, 4 and 8 can. With FP8 weights the experts are widened
    to give each rank whole blocks.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory} exists and is not an empty directory")
    config = _config(arch, heads, fp8, tp)
    tensors = {name: _tensor(name, shape, seed) for name, shape in tensor_shapes(config).items()}
    if "linear_num_heads" in config:
        tensors = _with_sharper_attention(tensors)
    tensors = _quantised(tensors) if fp8 else tensors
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
    with _undone_on_failure(directory):
        try:
            save_file(tensors, directory / "model.safetensors", {"format": "pt"})
            for name, content in files.items():
                (directory / name).write_text(json.dumps(content, indent=1))
        except (SafetensorError, OSError) as error:
            raise OSError(f"the model could not be written to {directory}: {error}") from error
    return directory


@contextlib.contextmanager
def _undone_on_failure(directory: Path) -> Iterator[None]:
    """Give a new or empty directory to write to. Half a model would block the next attempt."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for file in directory.iterdir():
            file.unlink()
        if is_new:
            directory.rmdir()
        raise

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

from nsa_plugin.local_server import published_features as published
from nsa_plugin.local_server import tiny_block_sparse, tiny_formats
from nsa_plugin.local_server.published_block_sparse import is_block_sparse, nested_for_text
from nsa_plugin.local_server.published_features import Config
from nsa_plugin.local_server.tiny_architectures import CONFIGS, EXPERTS, IMAGE_TOKEN, VOCABULARY
from nsa_plugin.local_server.tiny_shapes import tensor_shapes

_GROUP_HEADS = 8
"""DeepSeek-V4 projects its output in groups of this many heads."""
_LEAST_EXPERT_SHARE = 128
"""A rank's share of a quantised expert is at least this wide, which is one block of FP8."""
_LARGEST_SINK = 5
"""A sink of this size takes about as much attention as a whole window of tokens."""


def _tensor(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Matrices are normal with variance 1 / fan-in, gains are 1, and biases are 0.

    The exceptions are tensors that a server could otherwise mislay without changing its output.
    """
    dtype = torch.bfloat16 if name.endswith((".weight", "_proj")) else torch.float32
    random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if name.endswith("attn_sink"):
        return torch.rand(shape, generator=random) * _LARGEST_SINK
    if name.endswith("tid2eid"):  # the distinct experts of each token
        order = torch.rand(shape[0], EXPERTS, generator=random).argsort()
        return order[:, : shape[1]].contiguous()
    if name.startswith("image_") or name.endswith(("bias_vl", "q_weight", "k_weight")):
        return torch.randn(shape, generator=random)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith((".weight", "_scale"))), dtype=dtype)
    deviation = 2 if name.endswith((".ape", "_ape", "engram.embed.weight")) else shape[-1] ** -0.5
    return (torch.randn(shape, generator=random) * deviation).to(dtype)


def _with_sharper_attention(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Triple the latent. Beside linear layers, a near-even mean of 2,048 values would not show."""
    return {name: 3 * own if "kv_a_layernorm" in name else own for name, own in tensors.items()}


def _tensors(config: Config, seed: int) -> dict[str, torch.Tensor]:
    if is_block_sparse(config):
        return {
            name: tiny_block_sparse.rescaled(name, _tensor(name, shape, seed), config)
            for name, shape in tiny_block_sparse.tensor_shapes(config).items()
        }
    tensors = {name: _tensor(name, shape, seed) for name, shape in tensor_shapes(config).items()}
    return _with_sharper_attention(tensors) if "linear_num_heads" in config else tensors


def _as_published(config: Config, arch: str) -> Config:
    if is_block_sparse(config):
        return nested_for_text(config)
    return published.nested(config) if "text_config" in CONFIGS[arch] else config


def read_config(directory: Path) -> Config:
    """Return a tiny model's config, flat."""
    return published.flattened(json.loads((directory / "config.json").read_text()))


def read_weights(directory: Path) -> dict[str, torch.Tensor]:
    """Return a tiny model's tensors as an unquantised checkpoint would hold the same values."""
    config, stored = read_config(directory), load_file(directory / "model.safetensors")
    if "quantization_config" not in config:
        return stored
    return tiny_formats.restored(stored, tensor_shapes(config), config)


def _with_heads(config: Config, heads: int | None, tp: int) -> Config:
    if heads and is_block_sparse(config):
        config = tiny_block_sparse.with_heads(config, heads)
    elif heads and "o_groups" in config:
        if heads % (_GROUP_HEADS * tp):
            raise ValueError(f"each rank of DeepSeek-V4 needs whole groups of {_GROUP_HEADS} heads")
        config = config | {"num_attention_heads": heads, "o_groups": heads // _GROUP_HEADS}
    elif heads:
        config = config | {"num_attention_heads": heads, "num_key_value_heads": heads}
        config |= {"linear_num_heads": heads} if "linear_num_heads" in config else {}
    if config["num_attention_heads"] % tp:
        raise ValueError(f"{tp} ranks cannot share {config['num_attention_heads']} heads")
    kv_heads = config["num_key_value_heads"]
    if kv_heads % tp and tp % kv_heads:
        raise ValueError(f"{tp} ranks can neither share nor repeat {kv_heads} KV heads")
    return config


def _with_fp8_weights(config: Config) -> Config:
    if "quantization_config" in config:
        return config
    if "compress_ratios" in config:
        raise ValueError(
            "the tiny DeepSeek-V4's bf16 weights cannot be changed: "
            "v4-flash, v4-pro and v4.1-flash are the quantised ones"
        )
    if "index_kpool" in config:
        raise ValueError("the tiny GLM-5.3-Flash's bf16 weights cannot be changed")
    if is_block_sparse(config):
        raise ValueError("the tiny MiniMax's and Qwen's bf16 weights cannot be changed")
    return config | published.V32_QUANTISATION


def _config(arch: str, heads: int | None, fp8: bool, tp: int) -> Config:
    """Return the flat config of the model that is asked for."""
    if tp not in (1, 2, 4, 8):
        raise ValueError(f"a tiny model can be shared by 1, 2, 4 or 8 ranks, not by {tp}")
    config = tiny_block_sparse.with_linear_heads_for(published.flattened(CONFIGS[arch]), tp)
    config = _with_heads(_with_fp8_weights(config) if fp8 else config, heads, tp)
    if "quantization_config" not in config:
        return config
    share = config["num_attention_heads"] // tp
    if share % 2:
        raise ValueError(f"FP8 blocks need an even count of heads for each rank, not {share}")
    expert_width = max(config["moe_intermediate_size"], _LEAST_EXPERT_SHARE * tp)
    return config | {"moe_intermediate_size": expert_width}


def _tokenizer(has_images: bool) -> dict[str, Any]:
    """Pairs of letters, falling back to bytes: any text round-trips."""
    special, letters = ["<s>", "</s>"], f" {string.ascii_letters}{string.digits}"
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = list(itertools.product(letters, repeat=2))[: VOCABULARY - len(tokens)]
    tokens += map("".join, merges)
    if has_images:
        merges.pop(IMAGE_TOKEN - VOCABULARY)
        tokens[IMAGE_TOKEN] = "<image>"
        special.append("<image>")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **plain}
            for token in special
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

    `heads` replaces the attention heads, and GLM-5.3-Flash's 8 linear ones. MiniMax's and Qwen's
    KV heads change in proportion. `fp8` quantises V3.2's or GLM's weights by blocks, as the real
    checkpoints' are. `tp` is the most ranks that will share the model, which is 1, 2, 4 or 8. It
    widens quantised experts to give each rank whole blocks, and multiplies Qwen's linear heads.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory} exists and is not an empty directory")
    config = _config(arch, heads, fp8, tp)
    tensors = tiny_formats.stored(_tensors(config, seed), config)
    files = {
        "config.json": _as_published(config, arch),
        "tokenizer.json": _tokenizer(has_images="image_token_id" in config),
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

"""How the published checkpoints store their tensors: quantised, and for V4 under other names.

| Tensor | Codes | One scale for |
|---|---|---|
| Most matrices | FP8 | a block of the config's `weight_block_size` |
| Engram's tables | FP8 | 32 weights of a row |
| Routed experts, if the config says so | FP4, two to a byte | 32 weights of a row |

V3.2 and GLM keep their scales in float32, and V4 and V4.1 as exponents of one byte.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from nsa_plugin.local_server.published_features import Config, has_fp4_experts

Tensors = dict[str, torch.Tensor]
_Block = tuple[int, int]

_ROW_BLOCK = (1, 32)
_FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
"""The value of each code's three low bits. The fourth is the sign."""
_NEVER_QUANTISED = re.compile(
    r"^(lm_head|vision|aligner)\.|\.(embed_tokens|gate|weights_proj|eh_proj|compressor)\."
    r"|(markov|confidence)_head"
)
_DEEPSEEK_NAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"\.shared_head\.norm\.", ".norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.topk\.tid2eid", ".gate.tid2eid"),
    (r"\.e_score_correction_bias", ".bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
)
"""Applied in order, these turn SGLang's names into those of DeepSeek's own V4 checkpoints."""


def stored(tensors: Tensors, config: Config) -> Tensors:
    """Return the contents of the checkpoint's file, for a flat config."""
    result = {}
    for name, tensor in tensors.items():
        key, block = _stored_name(name, config), _block_of(name, tensor.ndim, config)
        if block is None:
            result[key] = tensor
            continue
        quantise = _as_fp4 if _is_fp4(name, config) else _as_fp8
        result[key], scales = quantise(tensor.float(), block)
        scale_type = torch.float8_e8m0fnu if _is_deepseeks_layout(config) else torch.float32
        result[_scale_name(key, config)] = scales.to(scale_type)
    return result


def restored(contents: Tensors, names: Iterable[str], config: Config) -> Tensors:
    """Undo `stored`. Every scale is a power of two, so bf16 holds the values exactly."""
    result = {}
    for name in names:
        key = _stored_name(name, config)
        tensor = contents[key]
        if block := _block_of(name, tensor.ndim, config):
            values = _from_fp4(tensor) if _is_fp4(name, config) else tensor.float()
            scales = contents[_scale_name(key, config)].float()
            tensor = (values * _over_blocks(scales, block, values.shape)).bfloat16()
        result[name] = tensor
    return result


def _is_deepseeks_layout(config: Config) -> bool:
    return "compress_ratios" in config and "quantization_config" in config


def _stored_name(name: str, config: Config) -> str:
    if not _is_deepseeks_layout(config) or name.startswith("vision."):
        return name
    name = name.replace(f"model.layers.{config['num_hidden_layers']}.", "mtp.0.")
    for ours, theirs in _DEEPSEEK_NAMES:
        name = re.sub(ours, theirs, name)
    return name


def _scale_name(key: str, config: Config) -> str:
    suffix = "scale" if _is_deepseeks_layout(config) else "weight_scale_inv"
    return key.removesuffix("weight") + suffix


def _is_fp4(name: str, config: Config) -> bool:
    return ".experts." in name and has_fp4_experts(config)


def _block_of(name: str, dimensions: int, config: Config) -> _Block | None:
    """Return how many rows and columns share a scale, or None if the tensor is not quantised."""
    is_matrix = dimensions == 2 and name.endswith(".weight")
    if "quantization_config" not in config or not is_matrix or _NEVER_QUANTISED.search(name):
        return None
    if ".indexer.wk." in name and _is_deepseeks_layout(config):
        return None
    if _is_fp4(name, config) or ".engram.embed." in name:
        return _ROW_BLOCK
    rows, columns = config["quantization_config"]["weight_block_size"]
    return rows, columns


def _over_blocks(scales: torch.Tensor, block: _Block, shape: torch.Size) -> torch.Tensor:
    """Repeat each block's scale for all of its weights."""
    repeated = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return repeated[: shape[0], : shape[1]]


def _least_scales(weights: torch.Tensor, block: _Block, largest_code: float) -> torch.Tensor:
    largest = torch.nn.functional.max_pool2d(weights.abs()[None], block, ceil_mode=True)[0]
    return (largest / largest_code).log2().ceil().exp2()


def _as_fp8(weights: torch.Tensor, block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    """Neighbouring blocks get 1, 2 or 4 times the least scale, so that a misplaced one shows."""
    least = _least_scales(weights, block, torch.finfo(torch.float8_e4m3fn).max)
    rows, columns = map(torch.arange, least.shape)
    scales = least * 2 ** ((rows[:, None] + columns) % 3)
    return (weights / _over_blocks(scales, block, weights.shape)).to(torch.float8_e4m3fn), scales


def _as_fp4(weights: torch.Tensor, block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    """The even column's code is a byte's low half."""
    scales = _least_scales(weights, block, float(_FP4_SIZES[-1]))
    values = weights / _over_blocks(scales, block, weights.shape)
    nearest = torch.bucketize(values.abs(), (_FP4_SIZES[:-1] + _FP4_SIZES[1:]) / 2)
    codes = (nearest + 8 * (values < 0)).to(torch.uint8)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8), scales


def _from_fp4(packed: torch.Tensor) -> torch.Tensor:
    pairs = packed.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
    return torch.cat([_FP4_SIZES, -_FP4_SIZES])[codes.int()]

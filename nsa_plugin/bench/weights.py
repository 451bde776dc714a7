"""Random weights of a realistic scale.

SGLang's own dummy weights are so small that every token goes to the same few experts.
"""

from __future__ import annotations

import math
import zlib

import torch

_FP4_DEVIATION = 2.93
"""This is the root mean square of the 16 values of e2m1."""
_EXPONENT_BIAS = 127
_VALUES_AT_ONCE = 2**28
"""Engram's tables are too large to have a second copy in bf16."""
_GAIN_LESS_ONE = ("GemmaRMSNorm", "GroupedGemmaRMSNorm", "Qwen4ExpPLEGroupedNorm")
"""SGLang's norms of these classes add 1 to their weights."""


@torch.no_grad()
def fill_weights(model: torch.nn.Module) -> None:
    """Give matrices variance 1 / fan-in, embeddings variance 1, gains 1 and biases 0.

    A quantised matrix has codes of about one size, and its scales bring it to that variance. Tables
    of integers, such as the hash layers' choice of experts, keep what SGLang gave them.
    """
    state = model.state_dict()
    for name, tensor in state.items():
        dice = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        scaled = name.removesuffix("_inv").removesuffix("_scale")
        if scaled != name and scaled in state:
            _fill_scales(tensor, state[scaled])
        elif tensor.dtype == torch.float8_e8m0fnu:  # the scales of an Engram table's rows
            tensor.view(torch.uint8).fill_(_EXPONENT_BIAS)
        elif _is_fp4(tensor) and name.endswith("weight"):
            tensor.view(torch.uint8).random_(generator=dice)
        elif tensor.is_floating_point() and tensor.ndim >= 2:
            deviation = tensor.shape[-1] ** -0.5
            if tensor.itemsize == 1:
                deviation /= 2.0 ** _scale_exponent(tensor)
            _fill_normal(tensor, 1 if "embed_tokens" in name else deviation, dice)
        elif tensor.is_floating_point():
            tensor.fill_(not name.endswith(("bias", "bias_vl")))
    for module in model.modules():
        if type(module).__name__ in _GAIN_LESS_ONE:
            module.get_parameter("weight").zero_()


def _is_fp4(tensor: torch.Tensor) -> bool:
    """SGLang keeps two FP4 codes in each byte of an integer tensor."""
    return tensor.dtype in (torch.int8, torch.uint8)


def _scale_exponent(matrix: torch.Tensor) -> int:
    """Scales are powers of two, as in V4.1's checkpoint. Others get SGLang's slower kernel."""
    scale = matrix.shape[-1] ** -0.5
    if _is_fp4(matrix):
        scale = (2 * matrix.shape[-1]) ** -0.5 / _FP4_DEVIATION
    return round(math.log2(scale))


def _fill_scales(scales: torch.Tensor, matrix: torch.Tensor) -> None:
    exponent = _scale_exponent(matrix)
    if scales.itemsize == 1:  # e8m0 holds an exponent alone
        scales.view(torch.uint8).fill_(_EXPONENT_BIAS + exponent)
    else:
        scales.fill_(2.0**exponent)


def _fill_normal(tensor: torch.Tensor, deviation: float, dice: torch.Generator) -> None:
    for part in tensor.split(max(1, _VALUES_AT_ONCE // max(1, math.prod(tensor.shape[1:])))):
        values = torch.empty_like(part, dtype=torch.bfloat16)
        part.copy_(values.normal_(0, deviation, generator=dice))

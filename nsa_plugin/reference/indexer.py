"""The front of DeepSeek-V3.2's indexer, in float64 and before quantising."""

from __future__ import annotations

import functools

import torch


def rotated(vectors: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Apply RoPE and the Hadamard transform to [tokens, heads, 128]."""
    angles = cos_sin[positions.long().clamp(0, len(cos_sin) - 1), None].double()
    real, imaginary, plain = vectors.double().split([32, 32, 64], -1)
    turned = torch.complex(real, imaginary) * torch.complex(*angles.chunk(2, -1))
    return torch.cat([turned.real, turned.imag, plain], -1) @ _hadamard(vectors.device)


@functools.cache
def _hadamard(device: torch.device) -> torch.Tensor:
    butterfly = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=device) / 2**0.5
    return functools.reduce(torch.kron, [butterfly] * 7)


def index_keys(
    keys: torch.Tensor,
    gain: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
) -> torch.Tensor:
    """Return the [tokens, 128] values that `store_index_keys` quantises."""
    normal = torch.layer_norm(keys.double(), (128,), gain.double(), bias.double(), eps)
    return rotated(normal[:, None], positions, cos_sin)[:, 0]


def read_index_keys(cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the [tokens, 128] e4m3 values of cached keys, and their [tokens, 1] scales."""
    place = (slots.long() // 64, slots.long() % 64)
    codes = cache[:, : 64 * 128].unflatten(1, (64, 128))[place].view(torch.float8_e4m3fn)
    return codes.double(), cache[:, 64 * 128 :].view(torch.float32)[place][:, None].double()

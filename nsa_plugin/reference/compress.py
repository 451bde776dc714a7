"""Compress attention in float64, with no state and no plan, and SGLang's layouts around it."""

from __future__ import annotations

import torch


def compress_windows(
    windows: torch.Tensor,
    positions: torch.Tensor,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    eps: float = 1e-6,
) -> torch.Tensor:
    """Pool [groups, window, 2 * c * d] tokens, whose last are at `positions`, to [groups, d]."""
    ratio, head, window = len(ape), len(norm_weight), windows.shape[1]
    kv, score = windows.double().chunk(2, dim=-1)
    score = score + ape.double().repeat(window // ratio, 1)
    if window > ratio:
        kv = torch.cat([kv[:, :ratio, :head], kv[:, ratio:, head:]], dim=1)
        score = torch.cat([score[:, :ratio, :head], score[:, ratio:, head:]], dim=1)
    absent = (positions[:, None] + torch.arange(1 - window, 1, device=kv.device) < 0)[..., None]
    rows = (kv.masked_fill(absent, 0) * score.masked_fill(absent, -torch.inf).softmax(1)).sum(1)
    rows = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * norm_weight.double()

    plain = head - 2 * freqs_cis.shape[1]
    pairs = torch.complex(rows[:, plain::2], rows[:, plain + 1 :: 2])
    rotated = torch.view_as_real(pairs * freqs_cis[positions + 1 - ratio]).flatten(1)
    return torch.cat([rows[:, :plain], rotated], dim=1)


def compress_sequence(
    kv_score: torch.Tensor,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    eps: float = 1e-6,
) -> torch.Tensor:
    """Return every row of one whole sequence, [tokens, 2 * c * d] to [tokens // ratio, d]."""
    ratio = len(ape)
    window = ratio * ape.shape[1] // len(norm_weight)
    positions = torch.arange(len(kv_score) // ratio, device=ape.device) * ratio + ratio - 1
    tokens = positions[:, None] + torch.arange(1 - window, 1, device=ape.device)
    windows = kv_score[tokens.clamp(min=0)]
    return compress_windows(windows, positions, ape, norm_weight, freqs_cis, eps)


def bias_as_loaded(ape: torch.Tensor) -> torch.Tensor:
    """Rearrange a checkpoint's bias as SGLang does: all earlier halves, then all later ones."""
    return ape.view(4, 2, -1).transpose(0, 1).reshape(4, -1) if len(ape) == 4 else ape


def bias_as_stored(ape: torch.Tensor) -> torch.Tensor:
    """Undo `bias_as_loaded`."""
    return ape.view(2, 4, -1).transpose(0, 1).reshape(4, -1) if len(ape) == 4 else ape


def as_cached(rows: torch.Tensor) -> torch.Tensor:
    """Return what SGLang's cache holds for `rows`, before quantisation."""
    if rows.shape[1] != 128:
        return rows
    hadamard = rows.new_ones(1, 1)
    while len(hadamard) < 128:
        hadamard = torch.cat([hadamard.repeat(1, 2), torch.cat([hadamard, -hadamard], dim=1)])
    return rows @ hadamard / 128**0.5


def read_cache(
    cache: torch.Tensor, locations: torch.Tensor, head: int, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the dequantised rows at `locations`, and the quantisation step at each value."""
    value_bytes, scale_bytes = (128, 4) if head == 128 else (576, 8)
    page, nth = (locations // page_size)[:, None], (locations % page_size)[:, None]

    def read(offset: int, size: int) -> torch.Tensor:
        return cache[page, offset + nth * size + torch.arange(size, device=cache.device)]

    values, scales = read(0, value_bytes), read(page_size * value_bytes, scale_bytes)
    codes = values[:, :448].contiguous().view(torch.float8_e4m3fn).double()
    if head == 128:
        scale = scales.view(torch.float32).double()
    else:
        scale = torch.exp2(scales[:, :7].double() - 127).repeat_interleave(64, dim=1)
    rows, step = codes * scale, _step(codes, 3, 2**-6) * scale
    if head == 512:
        rope = values[:, 448:].contiguous().view(torch.bfloat16).double()
        # Near zero, bf16 is finer than the float32 rounding of the rotation that made the value.
        rows, step = torch.cat([rows, rope], 1), torch.cat([step, _step(rope, 7, 2**-8)], 1)
    return rows, step


def cache_step(cached: torch.Tensor) -> torch.Tensor:
    """Return the quantisation step at each value of rows as `as_cached` gives them.

    Unlike `read_cache`'s, it owes nothing to the cache that is being judged.
    """
    if cached.shape[1] == 128:
        scale = cached.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448
        return _step(cached / scale, 3, 2**-6) * scale
    blocks = cached[:, :448].unflatten(1, (7, 64))
    # Rounding to bf16 comes first, and may lift a block's peak past a power of two.
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4) * (1 + 2**-7)
    scale = torch.exp2((peaks / 448).log2().ceil())
    steps = (_step(blocks / scale, 3, 2**-6) * scale).flatten(1)
    return torch.cat([steps, _step(cached[:, 448:], 7, 2**-8)], 1)


def _step(values: torch.Tensor, mantissa_bits: int, least: float) -> torch.Tensor:
    exponent = torch.frexp(values.abs().clamp(min=least)).exponent
    return torch.exp2(exponent.double() - 1 - mantissa_bits)

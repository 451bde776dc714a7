"""Tensors for judging a kernel: poisoned, fenced by guard words, and compared strictly."""

from __future__ import annotations

from dataclasses import replace

import torch

from nsa_plugin.metadata import Metadata

GUARD_BYTES = 512
POISON = 0x7F
"""In every byte: a huge integer, a huge float32 or bfloat16, and NaN in float16 and FP8."""


class CheckFailure(AssertionError):
    """A kernel got a conformance case wrong."""


class Arena:
    """Hands out one case's tensors, and afterwards checks that nothing else was touched."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.random = torch.Generator().manual_seed(seed)
        self._blocks: list[tuple[str, torch.Tensor]] = []
        self._inputs: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def output(self, name: str, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Return a tensor of NaN, or of huge integers."""
        size = torch.Size(shape).numel() * dtype.itemsize
        block = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=self.device)
        self._blocks.append((name, block))
        tensor = block[GUARD_BYTES : GUARD_BYTES + size].view(dtype).view(shape)
        return tensor.fill_(torch.nan) if dtype.is_floating_point else tensor

    def output_rows(
        self, name: str, *shape: int, spare: int, dtype: torch.dtype = torch.bfloat16
    ) -> torch.Tensor:
        """Return an output with `spare` values after each row, which must stay as they are."""
        whole = self.output(name, *shape[:-1], shape[-1] + spare, dtype=dtype)
        gaps = whole[..., shape[-1] :].view(torch.uint8)
        self._inputs.append((f"between the rows of {name}", gaps, gaps.clone()))
        return whole[..., : shape[-1]]

    def input(self, name: str, values: object, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a fenced copy of `values`, which the kernel must leave as it is."""
        source = torch.as_tensor(values, dtype=dtype)
        tensor = self.output(name, *source.shape, dtype=source.dtype).copy_(source)
        self._inputs.append((name, self._blocks[-1][1], self._blocks[-1][1].clone()))
        return tensor

    def poisoned(self, name: str, like: Metadata) -> Metadata:
        fresh: dict = {f: self.output(f"{name}.{f}", *t.shape) for f, t in like.buffers().items()}
        return replace(like, **fresh)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.random)

    def permutation(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self.random, dtype=torch.int32)

    def check(self) -> None:
        for name, block in self._blocks:
            for side, guard in (("before", block[:GUARD_BYTES]), ("after", block[-GUARD_BYTES:])):
                if (guard != POISON).any():
                    raise CheckFailure(f"a guard word {side} {name} was overwritten")
        for name, block, original in self._inputs:
            if not torch.equal(block, original):
                raise CheckFailure(f"the input {name} was changed")


def expect_equal(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if actual.dtype != expected.dtype:
        raise CheckFailure(f"{name} is {actual.dtype}, expected {expected.dtype}")
    expect_within(name, actual, expected, 0)


def expect_within(
    name: str, actual: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor | float
) -> None:
    """Every entry is within `bound`, and NaN and infinity appear just where expected."""
    if actual.shape != expected.shape:
        raise CheckFailure(f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    right |= expected.isfinite() & ((actual.double() - expected.double()).abs() <= bound)
    if not right.all():
        where = tuple((~right).nonzero()[0].tolist())
        raise CheckFailure(
            f"{name}{list(where)} expected {expected[where].item()}, actual "
            f"{actual[where].item()}; {int((~right).sum())} wrong, "
            f"{int(actual.isnan().sum())} NaN, {int(actual.isinf().sum())} infinite"
        )


def expect_close(name: str, actual: torch.Tensor, expected: torch.Tensor, error: float) -> None:
    """Each row's error, relative to its norm, is below `error`."""
    norm = expected.norm(dim=-1, keepdim=True)
    expect_within(name, actual, expected, error * norm)
    relative = ((actual.double() - expected).norm(dim=-1, keepdim=True) / norm).nan_to_num(0)
    if (relative > error).any():
        raise CheckFailure(f"{name} has a relative error of {relative.max():.2g}, above {error:g}")

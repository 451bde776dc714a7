"""Block-sparse attention on Hopper, with each row reading its own blocks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_batch import Batch
from nsa_plugin.kernels.block_sparse.attention_by_union import Unions
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common import arguments, cuda

MAX_SPLITS = 16
_INVARIANT_SPLITS = 4
_WINDOW = 640
"""A thread block looks up so many blocks at once."""


class Variant(NamedTuple):
    width: int
    fp8: int
    octets: int
    """A thread block serves 8 heads for each."""
    warps: int = 4

    def macros(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}

    def token_bytes(self) -> int:
        return self.width * (1 if self.fp8 else 2)

    def tokens(self) -> int:
        """A warp takes so many at a time."""
        return 16 if self.token_bytes() == 512 else 32

    def shared_bytes(self) -> int:
        staged = self.warps * 2 * self.tokens() * self.token_bytes()
        return staged + 8 * _WINDOW + 64 * self.octets * (self.warps + 1)

    def resident(self) -> int:
        """An SM has the registers for so many thread blocks."""
        return (12 if self.octets == 1 else 8) // self.warps


class Plan(NamedTuple):
    variant: Variant
    splits: int
    """So many thread blocks share a row's blocks."""


_Arguments = arguments.structure(
    batch=Batch,
    served=arguments.POINTER,
    tiles=arguments.INT32,
    tile_rows=arguments.INT32,
    splits=arguments.INT32,
    head_sets=arguments.INT32,
)


def _macros(chosen: Mapping[str, int]) -> dict[str, int]:
    variant = Variant(*(chosen[name.upper()] for name in Variant._fields))
    return {
        "TOKENS": variant.tokens(),
        "WINDOW": _WINDOW,
        "MAX_SPLITS": MAX_SPLITS,
        "RESIDENT": variant.resident(),
        "LAUNCH_SHARED_BYTES": variant.shared_bytes(),
    }


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@functools.cache
def load(variant: Variant, device: torch.device) -> cuda.CudaKernel:
    cubin = cuda.compile_for_hopper(SOURCE, **variant.macros())
    return cuda.CudaKernel(cubin, "by_row_kernel", device)


def choose_variant(width: int, fp8: bool, group: int) -> Variant:
    return Variant(width, fp8, octets=1 if group <= 8 else 2)


def choose_plan(inputs: Attending, invariant: bool) -> Plan:
    (kv_heads, rows, selected), group = inputs.blocks.shape, inputs.group
    variant = choose_variant(inputs.q.shape[2], inputs.is_fp8, group)
    clusters = None if invariant else rows * kv_heads * cdiv(group, 8 * variant.octets)
    most = min(selected, selected * inputs.block_size // (variant.warps * variant.tokens()))
    return Plan(variant, _splits(variant, clusters, most, inputs.q.device))


@functools.lru_cache(maxsize=4096)
def _splits(variant: Variant, clusters: int | None, most: int, device: torch.device) -> int:
    """Aim for about one thread block on each SM. None stands for any number of clusters."""
    wanted = _INVARIANT_SPLITS
    if clusters is not None:
        wanted = min(3 * cuda.sms(device) // (2 * clusters), 16 if clusters <= 6 else 8)
    widest = load(variant, device).widest_cluster(32 * variant.warps, variant.shared_bytes())
    return 1 << max(min(wanted, most, widest, MAX_SPLITS), 1).bit_length() - 1


def run_plan(
    plan: Plan, inputs: Attending, batch: ctypes.Structure, unions: Unions | None = None
) -> None:
    """Attend for every row but those that `unions` has served."""
    (variant, splits), (kv_heads, rows, _) = plan, inputs.blocks.shape
    head_sets = cdiv(inputs.group, 8 * variant.octets)
    packed = _Arguments(batch=batch, splits=splits, head_sets=head_sets)
    if unions:
        packed.served = unions.served.data_ptr()
        packed.tiles, packed.tile_rows = unions.served.shape[1], unions.tile_rows
    load(variant, inputs.q.device).launch(
        (rows * splits, kv_heads * head_sets, 1),
        32 * variant.warps,
        [packed],
        shared_bytes=variant.shared_bytes(),
        cluster=splits,
    )

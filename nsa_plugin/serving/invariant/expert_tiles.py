"""Tiles for SGLang's Triton experts that follow the batch.

In deterministic inference SGLang takes one tile of 64 routes and 32 channels. Only the channels
decide the order of a sum, so we fix those, and choose the rest by how many routes an expert has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from nsa_plugin.serving.invariant.op import InvariantOp, fp8_block, has_fp4_experts
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, wraps

_MODULE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
_CONFIG = wraps(
    f"{_MODULE}.try_get_optimal_moe_config",
    "w1_shape, w2_shape, top_k, dtype, M, is_marlin, block_shape, per_channel_quant, "
    "return_down_config",
    "In deterministic inference, the experts' tiles follow the batch in all but their depth.",
)
_SWAP = wraps(
    "sglang.kernels.ops.moe.fused_moe_triton_kernels.should_enable_swap_ab",
    "BLOCK_SIZE_M, BLOCK_SIZE_N",
    "With the weights on the left, a small FP8 tile rounds as a large one does.",
)
_EXPERTS = calls(
    f"{_MODULE}.fused_experts_impl",
    "hidden_states, w1, w2, topk_weights, topk_ids, b1, b2, inplace, ...",
    "At start-up, we see that all tiles give the same bits.",
)
_FP8_BLOCK = (128, 128)


class Tile(NamedTuple):
    columns: int
    stages: int
    band: int = 1
    """So many blocks of routes run together, and share their weights in the L2 cache."""
    warps: int = 4
    uses_tma: bool = False


class Tiles(NamedTuple):
    most_routes: float
    """They serve batches with up to so many routes for each expert, on average."""
    routes: int
    up: Tile
    down: Tile

    def configs(self, depth: int) -> tuple[dict[str, int], tuple[dict[str, int], int]]:
        up, down = (
            {
                "BLOCK_SIZE_M": self.routes,
                "BLOCK_SIZE_N": tile.columns,
                "BLOCK_SIZE_K": depth,
                "GROUP_SIZE_M": tile.band,
                "num_warps": tile.warps,
                "num_stages": tile.stages,
            }
            | ({"USE_TMA": True} if tile.uses_tma else {})
            for tile in (self.up, self.down)
        )
        return up, (down, self.routes)


class Table(NamedTuple):
    depth: int
    rows: tuple[Tiles, ...]


FP8 = Table(
    128,
    (
        Tiles(16, 16, Tile(64, 5), Tile(128, 2, uses_tma=True)),
        Tiles(math.inf, 64, Tile(128, 4, 16), Tile(128, 3, 8, uses_tma=True)),
    ),
)
"""More than 128 columns would span two scales, which the kernel then applies in another order."""
BF16 = Table(
    64,
    (
        Tiles(16, 16, Tile(64, 5), Tile(128, 3)),
        Tiles(64, 64, Tile(128, 4, 16), Tile(128, 4, 16)),
        Tiles(math.inf, 128, Tile(128, 3, 8, warps=8), Tile(128, 3, 8, warps=8)),
    ),
)


class ExpertTiles(InvariantOp):
    name, seams = "experts' tiles that follow the batch", (_CONFIG, _SWAP, _EXPERTS)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return super().applies_to(launch) and not has_fp4_experts(launch)

    def obstacle(self) -> str | None:
        block = fp8_block(self.model.launch)
        self._table = FP8 if block else BF16
        return None if block in ((), _FP8_BLOCK) else "we have tiles only for FP8 blocks of 128"

    def warm_up(self) -> None:
        """That all tiles round alike is up to the compiler, so we do not take it on trust."""
        if not tiles_agree(self._table, self.model.device):
            raise RuntimeError("with this Triton, the tiles round differently")

    def install(self) -> None:
        _checked.add(self._table)
        changes.wrap(_CONFIG, _choose)
        changes.wrap(_SWAP, _swaps)


_checked: set[Table] = set()


def _choose(
    stock: Callable[..., Any],
    w1_shape: Sequence[int],
    w2_shape: Sequence[int],
    top_k: int,
    dtype: str | None,
    rows: int,
    **options: Any,
) -> Any:
    kind = (dtype, tuple(options.get("block_shape") or ()))
    table = {("fp8_w8a8", _FP8_BLOCK): FP8, (None, ()): BF16}.get(kind)
    if table not in _checked or not options.get("return_down_config"):
        return stock(w1_shape, w2_shape, top_k, dtype, rows, **options)
    routes = rows * top_k / w1_shape[0]
    return next(tiles for tiles in table.rows if routes <= tiles.most_routes).configs(table.depth)


def _swaps(stock: object, routes: int, columns: int) -> bool:
    return routes < 64


def tiles_agree(table: Table, device: torch.device) -> bool:
    """Run two small experts with each of the table's tiles, and compare the bits."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device)

    dtype = torch.float8_e4m3fn if table is FP8 else torch.bfloat16
    x, up, down = normal(80, 512).bfloat16(), normal(2, 512, 512), normal(2, 512, 256)
    choices = torch.arange(2, dtype=torch.int32, device=device).repeat(len(x), 1)
    run = partial(_EXPERTS, w1=up.to(dtype), w2=down.to(dtype), topk_ids=choices, inplace=True)
    if table is FP8:
        scales = {"w1_scale": normal(2, 4, 4).exp(), "w2_scale": normal(2, 4, 2).exp()}
        run = partial(run, use_fp8_w8a8=True, block_shape=list(_FP8_BLOCK), **scales)
    gains, results = normal(len(x), 2), []
    for tiles in table.rows:
        with (
            changes.replaced(_CONFIG, lambda *_, tiles=tiles, **__: tiles.configs(table.depth)),
            changes.replaced(_SWAP, partial(_swaps, None)),
        ):
            results.append(run(x.clone(), topk_weights=gains, filter_expert=False))
    return all(torch.equal(result, results[0]) for result in results)

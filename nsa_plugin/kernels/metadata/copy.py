"""Copy one backend's metadata to any number of others, in one launch."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import PreparedLaunch, launch, programs_per_row
from nsa_plugin.kernels.metadata.checks import (
    check_metadata,
    check_outputs_apart,
    check_same_layout,
)
from nsa_plugin.kernels.metadata.rows import pick
from nsa_plugin.metadata import MAX_LENGTH, TABLES, Metadata, Mode

BLOCK = tl.constexpr(1024)
_MAX_TOKENS = tl.constexpr(MAX_LENGTH + MAX_LENGTH // 2)


@triton.jit
def _copy(
    source: tl.tensor, target: tl.tensor, count: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> None:
    start = part * BLOCK
    while start < count:
        index = start + tl.arange(0, BLOCK)
        tl.store(target + index, tl.load(source + index, index < count), index < count)
        start += parts * BLOCK


@triton.jit
def _cache_length(
    cache_lengths: tl.tensor,
    row_lengths: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    MAY_BE_RAGGED: tl.constexpr,
) -> tl.tensor:
    """Return the cache length of the request that a row belongs to."""
    tokens = tl.load(cache_lengths + row // WIDTH)
    if MAY_BE_RAGGED:
        if tl.load(row_lengths + rows - 1) == 0:
            # Rows are left over, so they are packed. A request's lengths rise by one to its own.
            tokens = tl.load(row_lengths + row)
            rising = row >= 0
            for ahead in tl.static_range(1, WIDTH):
                later = tl.load(row_lengths + row + ahead, row + ahead < rows, other=-1)
                rising &= (later == tokens + 1) | ((later == 0) & (tokens == 0))
                tokens = tl.where(rising, later, tokens)
    return tl.minimum(tokens, _MAX_TOKENS)


@triton.jit(do_not_specialize=["parts", "rows"])
def _copy_kernel(
    parts: tl.tensor,
    rows: tl.tensor,
    cache_lengths: tl.tensor,
    row_lengths: tl.tensor,
    vectors: tl.tuple,
    vector_targets: tl.tuple,
    vector_sizes: tl.tuple,
    tables: tl.tuple,
    table_targets: tl.tuple,
    table_widths: tl.tuple,
    TOKENS_PER_ENTRY: tl.constexpr,
    WIDTH: tl.constexpr,
    MAY_BE_RAGGED: tl.constexpr,
) -> None:
    role, backend = tl.program_id(0), tl.program_id(1)
    for field in tl.static_range(len(vectors)):
        if role == field:
            size = (vector_sizes[field] - 3) // 2
            _copy(vectors[field], pick(vector_targets[field], backend), size, role * 0, 1)
    if role >= len(vectors):
        row, part = ((role - len(vectors)) // parts).to(tl.int64), (role - len(vectors)) % parts
        tokens = _cache_length(cache_lengths, row_lengths, row, rows, WIDTH, MAY_BE_RAGGED)
        for table in tl.static_range(len(tables)):
            width = table_widths[table]
            live = tl.minimum(tl.cdiv(tokens, TOKENS_PER_ENTRY[table]), width)
            target = pick(table_targets[table], backend)
            _copy(tables[table] + row * width, target + row * width, live, part, parts)


def _shared_with(src: Metadata, item: Metadata) -> list[str]:
    return [name for name, own in item.buffers().items() if own.is_set_to(getattr(src, name))]


def _arguments(
    src: Metadata, out: Metadata | Sequence[Metadata]
) -> tuple[tuple[int, int], tuple[Any, ...]]:
    if not isinstance(src, Metadata):
        raise ValueError(f"src must be a Metadata, got {type(src).__name__}")
    check_metadata("src", src)
    group = check_metadata("out", out)
    check_same_layout("out", group[0], "src", src)
    # A buffer may be shared with the source, since copying it to itself changes nothing.
    own = [item.without(_shared_with(src, item)) for item in group]
    check_outputs_apart(own, **{f"src.{name}": buffer for name, buffer in src.buffers().items()})
    tables = {name: tensor for name, tensor in src.buffers().items() if name in TABLES}
    vectors = {name: tensor for name, tensor in src.buffers().items() if name not in TABLES}

    def targets(names: Sequence[str]) -> tuple[Any, ...]:
        return tuple(tuple(getattr(item, name) for item in group) for name in names)

    parts = programs_per_row(src.rows, src.page_table.device, 16)
    return (len(vectors) + src.rows * parts, len(group)), (
        parts,
        src.rows,
        src.cache_seqlens,
        src.seqlens_expanded,
        tuple(vectors.values()),
        targets(list(vectors)),
        # Triton recompiles for a tuple's integers that are 1 or a multiple of 16. 2n + 3 is
        # neither, so one binary serves every batch size.
        tuple(2 * vector.numel() + 3 for vector in vectors.values()),
        tuple(tables.values()),
        targets(list(tables)),
        tuple(table.shape[1] for table in tables.values()),
        (src.page_size, 1),
        src.rows_per_request,
        src.mode is Mode.DRAFT_EXTEND,
    )


def copy_metadata(src: Metadata, out: Metadata | Sequence[Metadata]) -> None:
    """Copy `src` to one `Metadata`, or several, of its layout, in one launch.

    Schedules travel too, FlashMLA's included. Table entries past a request's cache length are not
    touched. A ragged batch does not record whose each row is, so there, requests whose row lengths
    run on from each other count as one, for up to `draft_tokens` rows.
    """
    grid, arguments = _arguments(src, out)
    launch(_copy_kernel, grid, src.page_table.device, *arguments)


def prepare_copy(src: Metadata, out: Sequence[Metadata]) -> Callable[[], None]:
    """Copy once, and return a callable that copies again at the cost of one raw launch."""
    grid, arguments = _arguments(src, out)
    prepared = PreparedLaunch(_copy_kernel, grid, src.page_table.device, (), arguments)
    return lambda: prepared.run(prepared.programs)

"""Compare DeepSeek-V4's replay metadata, exactly, with what the reference makes of the batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from nsa_plugin.kernels.common.checks import INDEX, check_int, check_tensor
from nsa_plugin.kernels.metadata.v4_buffers import (
    PAGE_SIZE,
    SELECTIONS,
    WINDOW,
    WindowBatch,
    WindowLayout,
    WindowMetadata,
)
from nsa_plugin.kernels.metadata.v4_metadata import MAX_ROWS, check_layout
from nsa_plugin.metadata import Mode
from nsa_plugin.reference import v4_metadata as reference
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import (
    Evidence,
    EvidenceKind,
    Place,
    VerificationError,
    first_difference,
)

MAX_ENTRIES = 2**27
"""Far above any server's tables. It keeps a damaged dump from taking all memory."""


class _Slots(NamedTuple):
    """All that a build reads of the scheduler's two tables, with a row for each request."""

    page_starts: torch.Tensor
    recent: torch.Tensor
    """The last tokens' slots, newest first, and then the new tokens'."""
    recent_in_window: torch.Tensor


def _recent_positions(layout: WindowLayout, lengths: torch.Tensor) -> torch.Tensor:
    return lengths[:, None] - 1 - torch.arange(WINDOW + layout.width, device=lengths.device)


def _read_slots(layout: WindowLayout, batch: WindowBatch) -> _Slots:
    lengths = reference.cache_lengths(layout, batch.seq_lens)
    starts = torch.arange(layout.pages, device=lengths.device) * PAGE_SIZE
    page_starts = reference.slots_at(batch, torch.where(starts < lengths[:, None], starts, -1))
    recent = reference.slots_at(batch, _recent_positions(layout, lengths))
    recent = torch.cat([recent, batch.out_cache_loc.view(len(lengths), -1)], 1)
    return _Slots(page_starts, recent, reference.in_window_cache(batch, recent))


class ExpectedWindowMetadata:
    """What `actual` must hold once a graph has built it. Nothing here waits for the device.

    It is made before the replay, and so also catches writes outside the tables' live region.
    """

    def __init__(self, actual: WindowMetadata, batch: WindowBatch) -> None:
        layout = actual.layout
        self._place = Place(layout.mode.value, actual.batch_size, 0 if layout.steps > 1 else None)
        self._batch = batch._replace(
            seq_lens=batch.seq_lens.clone(),
            req_pool_indices=reference.pool_rows(batch),
            out_cache_loc=batch.out_cache_loc.clone(),
        )
        self._slots = _read_slots(layout, self._batch)
        self._actual, self._expected = actual, actual.clone()
        reference.build_window_metadata(self._expected, self._batch)

    def comparisons(self) -> list[Comparison]:
        """Compare the buffers as they are now, but for those that top-k has overwritten.

        The scheduler may free a finished request's slots while its last replay runs. Nobody can
        then say which slots the graph saw, so that replay passes.
        """
        now = _read_slots(self._actual.layout, self._batch)
        same = [(one == other).all() for one, other in zip(self._slots, now, strict=True)]
        is_settled, found = torch.stack(same).all(), []
        for name, expected in self._expected.buffers().items():
            if name not in SELECTIONS:
                actual = getattr(self._actual, name).clone()
                explain = partial(self._explain, name, expected, actual)
                found.append(Comparison((expected != actual).any() & is_settled, explain))
        return found

    def _explain(
        self, name: str, expected: torch.Tensor, actual: torch.Tensor
    ) -> VerificationError | None:
        """Attach the batch's lengths, and the first wrong row with its request's slots."""
        error, layout = first_difference(self._place, name, expected, actual), self._actual.layout
        if error is None:
            return None
        source = error.row
        if name.endswith("_groups") and layout.mode is Mode.TARGET_VERIFY:
            source = int(expected[error.row, 1]) % MAX_ROWS
        if name == "window_out" and layout.steps > 1:
            error.draft_step = error.column
        request = source if name.endswith("_pages") else source // layout.width
        settings = {key: value for key, value in layout._asdict().items() if key != "mode"}
        tensors = {
            "seq_lens": self._batch.seq_lens,
            "req_pool_indices": self._batch.req_pool_indices,
            "out_cache_loc": self._batch.out_cache_loc,
            **{key: slots[request] for key, slots in self._slots._asdict().items()},
            "expected": expected[error.row].reshape(-1),
            "actual": actual[error.row].reshape(-1),
        }
        settings["request"] = request
        error.evidence = Evidence(settings, tensors, EvidenceKind.V4_METADATA)
        return error


def rebuild_row(
    recorded: VerificationError, build: Callable[[WindowMetadata, WindowBatch], None]
) -> torch.Tensor:
    """Return the row that a dump names, as `build` makes it from the dump's inputs."""
    tensors, settings = recorded.evidence.tensors, recorded.evidence.settings
    settings = {"index_page_size": 0, **settings}  # which V4's older dumps lack
    layout = WindowLayout(Mode(recorded.mode), *(settings[key] for key in WindowLayout._fields[1:]))
    _check_sizes(recorded, layout)
    out = WindowMetadata.allocate(layout, recorded.batch_size, "cpu")
    row = out.buffers()[recorded.field][recorded.row : recorded.row + 1]
    if recorded.field in ("page_table", "c128_slots", "c1_pages", "c2_pages"):
        row.copy_(tensors["expected"])  # for the entries that a build does not touch
    build(out, _recorded_batch(layout, tensors, settings["request"]))
    return row.flatten()


def _check_sizes(recorded: VerificationError, layout: WindowLayout) -> None:
    """Refuse a dump whose parts do not fit together, before anything is allocated for it."""
    check_layout(layout)
    size, rows = recorded.batch_size, recorded.batch_size * layout.width
    check_int("the count of rows", rows, 1, MAX_ROWS)
    shapes = {name: shape for name, (shape, _) in layout.buffers(size).items()}
    check_int("the count of entries", sum(map(math.prod, shapes.values())), 1, MAX_ENTRIES)
    field_rows, *row_shape = shapes[recorded.field]
    check_int("row", recorded.row, 0, field_rows - 1)
    check_int("request", recorded.evidence.settings["request"], 0, size - 1)
    recent = WINDOW + layout.width + layout.width * layout.steps
    lengths = {
        "seq_lens": size,
        "req_pool_indices": size,
        "out_cache_loc": rows * layout.steps,
        "page_starts": layout.pages,
        "recent": recent,
        "recent_in_window": recent,
        "actual": math.prod(row_shape),
    }
    for name, length in lengths.items():
        check_tensor(name, recorded.evidence.tensors[name], [length], INDEX)


def _recorded_batch(
    layout: WindowLayout, tensors: dict[str, torch.Tensor], request: int
) -> WindowBatch:
    """Give every request the slots of the one that was recorded."""
    slots = _Slots(*(tensors[key] for key in _Slots._fields))
    seq_lens, pool_rows = tensors["seq_lens"], tensors["req_pool_indices"]
    positions = _recent_positions(layout, reference.cache_lengths(layout, seq_lens))[request]
    length, highest = int(positions[0]) + 1, int(slots.recent.max())
    check_int("the request's length", length, 0, MAX_ENTRIES)
    check_int("the highest slot", highest, 0, MAX_ENTRIES)

    own = torch.zeros(max(layout.pages * PAGE_SIZE, length), dtype=torch.int32)
    own[::PAGE_SIZE][: layout.pages] = slots.page_starts
    own[positions[positions >= 0]] = slots.recent[: len(positions)][positions >= 0].int()
    full_to_window, is_slot = torch.full((highest + 1,), -1), slots.recent >= 0
    full_to_window[slots.recent[is_slot]] = slots.recent_in_window[is_slot]
    req_to_token = own.expand(int(pool_rows.max()) + 1, -1)
    return WindowBatch(seq_lens, pool_rows, tensors["out_cache_loc"], req_to_token, full_to_window)

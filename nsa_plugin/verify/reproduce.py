"""Reproduce a dumped failure of metadata or page gathering from its inputs, on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from nsa_plugin.kernels.block_sparse.attention import block_sparse_attention
from nsa_plugin.kernels.common.checks import INDEX, INT32, check_int, check_tensor
from nsa_plugin.kernels.metadata.build import build_metadata
from nsa_plugin.kernels.metadata.v4_metadata import build_window_metadata
from nsa_plugin.metadata import MAX_LENGTH, TABLES, Metadata, Mode
from nsa_plugin.reference import metadata as reference
from nsa_plugin.reference import v4_metadata as v4_reference
from nsa_plugin.reference.block_sparse_attention import gather_block_slots
from nsa_plugin.verify import v4_metadata
from nsa_plugin.verify.metadata import SCHEDULES
from nsa_plugin.verify.report import (
    EvidenceKind,
    Place,
    VerificationError,
    first_difference,
)

_MAX_DRAFT_TOKENS, _MAX_ROWS, _MAX_TOKENS = 256, 2**16, 2**25
_MAX_SCHEDULED_TOKENS, _MAX_GATHERED_TOKENS = 2**30, 2**17
"""Far above any server's. They keep a damaged header from costing hours, or all memory."""


@dataclass(frozen=True)
class Reproduction:
    error: VerificationError | None
    """The recorded buffer against a fresh reference. For a table, only its first wrong row."""
    kernel_is_right: bool | None
    """Whether our kernel gives the expected values now. None if it does not build them."""


def reproduce(recorded: VerificationError) -> Reproduction:
    """Rebuild the failed field. A dump that holds only a report raises `KeyError`."""
    by_kind = {
        EvidenceKind.DSA_METADATA: _reproduce_dsa_metadata,
        EvidenceKind.V4_METADATA: _reproduce_v4_metadata,
        EvidenceKind.GATHERED_BLOCKS: _reproduce_gathered_blocks,
    }
    _check_against_report(recorded)
    return by_kind[recorded.evidence.kind](recorded)


def _check_against_report(recorded: VerificationError) -> None:
    """The two recorded buffers must be alike, and hold the values that the report names."""
    expected, actual = (recorded.evidence.tensors[name] for name in ("expected", "actual"))
    check_tensor("expected", expected, expected.shape, INDEX)
    check_tensor("actual", actual, expected.shape, INDEX)
    is_row = recorded.evidence.kind is not EvidenceKind.DSA_METADATA or recorded.field in TABLES
    if is_row:
        check_tensor("expected", expected, [None], INDEX)
    rows = 1 if is_row else len(expected)
    check_int("row", recorded.row, 0, 2**31 - 1 if is_row else rows - 1)
    check_int("column", recorded.column, 0, expected.numel() // rows - 1)
    for name, buffer in (("expected", expected), ("actual", actual)):
        held = buffer.view(rows, -1)[0 if is_row else recorded.row, recorded.column].item()
        if held != getattr(recorded, name):
            raise ValueError(f"{name} holds {held} where the report has {getattr(recorded, name)}")


def _reproduce_dsa_metadata(recorded: VerificationError) -> Reproduction:
    """Schedules keep the library's values that the dump holds."""
    tensors, name = recorded.evidence.tensors, recorded.field
    expected, actual = tensors["expected"], tensors["actual"]
    _check_sizes(recorded)
    if name not in SCHEDULES:
        expected = _rebuild(recorded, reference.build_metadata)
        check_tensor("actual", actual, expected.shape, INDEX)
    place = Place(recorded.mode, recorded.batch_size, recorded.draft_step)
    if name in TABLES:
        error = first_difference(place, name, expected[None], actual[None])
        error = error and replace(error, row=recorded.row, note=recorded.note)
    else:
        error = first_difference(place, name, expected, actual)
    if name in SCHEDULES and name != "indexer_schedule":
        return Reproduction(error, None)
    return Reproduction(error, torch.equal(_rebuild(recorded, build_metadata), expected))


def _reproduce_v4_metadata(recorded: VerificationError) -> Reproduction:
    expected = v4_metadata.rebuild_row(recorded, v4_reference.build_window_metadata)
    place = Place(recorded.mode, recorded.batch_size, recorded.draft_step)
    actual = recorded.evidence.tensors["actual"]
    error = first_difference(place, recorded.field, expected[None], actual[None])
    is_right = torch.equal(v4_metadata.rebuild_row(recorded, build_window_metadata), expected)
    return Reproduction(error and replace(error, row=recorded.row), is_right)


def _reproduce_gathered_blocks(recorded: VerificationError) -> Reproduction:
    """The kernel attends to a cache of zeros, which is one row repeated."""
    tensors, settings = recorded.evidence.tensors, recorded.evidence.settings
    blocks, starts, actual = tensors["blocks"], tensors["page_starts"], tensors["actual"]
    sizes: dict = {name: settings[name] for name in ("block_size", "page_size")}
    check_int("page_size", sizes["page_size"], 1, 2**16)
    check_int("block_size", sizes["block_size"], 1, sizes["page_size"])
    check_int("position", settings["position"], 0, _MAX_TOKENS)
    check_int("cache_slots", settings["cache_slots"], 1, 2**31 - 1)
    check_tensor("page_starts", starts, [settings["position"] // sizes["page_size"] + 1], INT32)
    check_tensor("blocks", blocks, actual.shape, INT32)
    check_int("the count of tokens", len(blocks) * sizes["block_size"], 1, _MAX_GATHERED_TOKENS)

    slots = starts[:, None] + torch.arange(sizes["page_size"], dtype=torch.int32)
    lengths = torch.tensor([settings["position"] + 1])
    request = (blocks[None, None], slots.view(1, -1), None, lengths)
    expected = gather_block_slots(*request, settings["cache_slots"], **sizes, token_table=True)
    q, gathered = torch.zeros(1, 1, 128, dtype=torch.bfloat16), torch.empty_like(expected)
    cache = q.expand(settings["cache_slots"], -1, -1)
    block_sparse_attention(
        q, cache, cache, *request, 1.0, **sizes, token_table=True, gathered=gathered
    )
    place = Place(recorded.mode, recorded.batch_size, recorded.draft_step)
    error = first_difference(place, recorded.field, expected[0], actual[None])
    return Reproduction(error and replace(error, row=recorded.row), torch.equal(gathered, expected))


def _check_sizes(recorded: VerificationError) -> None:
    settings, tensors = recorded.evidence.settings, recorded.evidence.tensors
    check_int("draft_tokens", settings["draft_tokens"], 0, _MAX_DRAFT_TOKENS)
    check_int("page_size", settings["page_size"], 1, 2**16)
    check_int("index_topk", settings["index_topk"], 1)
    check_int("length_offset", settings["length_offset"], 0, _MAX_DRAFT_TOKENS)
    seq_lens, is_table = tensors["seq_lens"], recorded.field in TABLES
    check_tensor("seq_lens", seq_lens, [None if is_table else recorded.batch_size], INDEX)
    width = 1 if Mode(recorded.mode) is Mode.DECODE else settings["draft_tokens"]
    check_int("the count of rows", len(seq_lens) * width, 0, _MAX_ROWS)
    if recorded.field == "indexer_schedule":
        tokens = int(seq_lens.clamp(0, MAX_LENGTH).sum()) * width
        check_int("the count of scheduled tokens", tokens, 0, _MAX_SCHEDULED_TOKENS)
    if is_table and len(seq_lens):  # a spare row has no request
        check_tensor("seq_lens", seq_lens, [1], INDEX)
        check_tensor("slots", tensors["slots"], [1, None], INDEX)
        check_int("row", recorded.row, 0, recorded.batch_size * width - 1)
        entries = width * tensors["slots"].numel()
        check_int("the count of entries", entries, 0, v4_metadata.MAX_ENTRIES)


def _rebuild(recorded: VerificationError, build: Callable[..., None]) -> torch.Tensor:
    tensors, settings, name = recorded.evidence.tensors, recorded.evidence.settings, recorded.field
    seq_lens, before = tensors["seq_lens"], tensors["expected"]
    req_to_token = torch.zeros(1, 1, dtype=torch.int32)
    if name in TABLES:
        if not len(seq_lens):
            return before  # a row that no request owns
        every = settings["page_size"] if name == "page_table" else 1
        check_int("the count of tokens", tensors["slots"].numel() * every, 0, _MAX_TOKENS)
        req_to_token = tensors["slots"].repeat_interleave(every, dim=1)
    out = Metadata.allocate(
        Mode(recorded.mode),
        len(seq_lens),
        req_to_token.shape[1],
        settings["page_size"],
        settings["draft_tokens"],
        token_table=name == "token_table",
        device="cpu",
    )
    if name == "indexer_schedule":
        out = replace(out, indexer_schedule=torch.zeros_like(before))
    elif name in TABLES:
        getattr(out, name)[0] = before[: getattr(out, name).shape[1]]
    build(
        out,
        seq_lens,
        torch.zeros_like(seq_lens),
        req_to_token,
        settings["index_topk"],
        tensors.get("extend_lens"),
        length_offset=settings["length_offset"],
    )
    if name not in TABLES:
        return getattr(out, name)
    row = getattr(out, name)[0]
    return torch.cat([row, before[len(row) :]])

"""Failure dumps: a safetensors file whose header holds the report. See docs/debugging.md."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
import time
from pathlib import Path

import safetensors
import safetensors.torch

from nsa_plugin.verify.report import Evidence, EvidenceKind, VerificationError

FORMAT = "nsa_plugin.dump"
VERSION = 3
"""The version of the file's layout. What its tensors mean is told by the header's `kind`."""
MAX_DUMPS = 200
"""In one directory, so that a server which fails and restarts for ever cannot fill a disk."""
_NUMBER = (int, float)
_REPORT_TYPES: dict[str, type | tuple[type, ...]] = {
    "mode": str,
    "batch_size": int,
    "draft_step": (int, type(None)),
    "field": str,
    "row": int,
    "column": int,
    "expected": _NUMBER,
    "actual": _NUMBER,
    "count": int,
    "note": str,
}


class DumpError(ValueError):
    """The file is not a dump that this release can read."""


def save_dump(error: VerificationError, directory: Path) -> Path:
    """Write `error` and its evidence to a new file in `directory`."""
    tensors = {name: t.cpu().contiguous().clone() for name, t in error.evidence.tensors.items()}
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "kind": error.evidence.kind.value,
        "report": json.dumps(dataclasses.asdict(error)),
        "settings": json.dumps(error.evidence.settings),
        "origin": json.dumps(error.origin),
    }
    directory.mkdir(parents=True, exist_ok=True)
    if len(list(directory.glob("nsa-plugin-*.safetensors"))) >= MAX_DUMPS:
        raise OSError(f"{directory} already holds {MAX_DUMPS} dumps")
    prefix = time.strftime("nsa-plugin-%Y%m%d-%H%M%S-")
    descriptor, name = tempfile.mkstemp(".safetensors", prefix, directory)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(safetensors.torch.save(tensors, header))
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)


def load_dump(path: Path) -> VerificationError:
    """Return the error that was recorded, with its evidence."""
    if not path.is_file():
        raise DumpError(f"{path} is not a file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise DumpError(f"{path} is a safetensors file, but not an nsa-plugin dump")
            if header.get("version") not in [str(known) for known in range(1, VERSION + 1)]:
                raise DumpError(
                    f"{path} has dump format version {header.get('version')}, and this release "
                    f"reads up to {VERSION}: upgrade nsa-plugin"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        error = VerificationError(**json.loads(header["report"]))
        settings = {**json.loads(header["settings"])}
        error.evidence = Evidence(settings, tensors, _kind(path, header, has_tensors=bool(tensors)))
        error.origin = {**json.loads(header.get("origin", "{}"))}
    except safetensors.SafetensorError as cause:
        raise DumpError(f"{path} is truncated, or is not a safetensors file ({cause})") from cause
    except (KeyError, TypeError, json.JSONDecodeError) as cause:
        raise DumpError(f"{path} is a damaged dump: its header is incomplete ({cause})") from cause
    except RecursionError as cause:
        raise DumpError(f"{path} is a damaged dump: its header is nested too deeply") from cause
    if error.evidence.kind is not EvidenceKind.REPORT and not tensors:
        raise DumpError(f"{path} is a damaged dump: its tensors are missing")
    for name, types in _REPORT_TYPES.items():
        if not isinstance(getattr(error, name), types):
            raise DumpError(f"{path} is a damaged dump: its {name} is {getattr(error, name)!r}")
    return error


def _kind(path: Path, header: dict[str, str], has_tensors: bool) -> EvidenceKind:
    """Versions 1 and 2 have no `kind`: there the version itself tells the families apart."""
    if header["version"] == "1":
        return EvidenceKind.DSA_METADATA if has_tensors else EvidenceKind.REPORT
    if header["version"] == "2":
        return EvidenceKind.V4_METADATA
    try:
        return EvidenceKind(header["kind"])
    except ValueError as cause:
        raise DumpError(
            f"{path} is a dump of kind {header['kind']!r}, which this release does not know: "
            "upgrade nsa-plugin"
        ) from cause

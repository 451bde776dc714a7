"""What a failed check says."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """The batch in which a check was made."""

    mode: str
    batch_size: int
    draft_step: int | None = None


@dataclass(eq=False)
class VerificationError(RuntimeError):
    """A buffer differs from the reference. `row` and `column` are those of the first difference."""

    mode: str
    batch_size: int
    draft_step: int | None
    field: str
    row: int
    column: int
    expected: float
    actual: float
    count: int
    note: str = ""

    def __post_init__(self) -> None:
        self.evidence = Evidence()
        self.dump_path: Path | None = None
        self.origin: dict[str, str] = {}
        """The worker, its GPU and its versions."""

    def __str__(self) -> str:
        step = "none" if self.draft_step is None else self.draft_step
        origin = ", ".join(f"{name} {value}" for name, value in self.origin.items())
        command = shlex.join(["nsa-plugin", "replay", str(self.dump_path)])
        return (
            f"mode {self.mode}, batch size {self.batch_size}, draft step {step}: "
            f"{self.field}[row {self.row}, column {self.column}] "
            f"expected {self.expected}, actual {self.actual}; "
            f"{self.count} {'entry differs' if self.count == 1 else 'entries differ'}"
            + (f" ({self.note})" if self.note else "")
            + (f". Reproduce with: {command}" if self.dump_path else "")
            + (f"\nFound on {origin}" if origin else "")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        fields = tuple(getattr(self, name) for name in self.__dataclass_fields__)
        return type(self), fields, {"dump_path": self.dump_path, "origin": self.origin}


class EvidenceKind(Enum):
    """What a failure's settings and tensors describe. Dumps store these values."""

    REPORT = "report"
    """There are none, because the inputs are addresses or come from prompts."""
    DSA_METADATA = "dsa_metadata"
    V4_METADATA = "v4_metadata"
    GATHERED_BLOCKS = "gathered_blocks"


@dataclass
class Evidence:
    """What it takes to reproduce a failure: lengths and slot numbers, never prompt content."""

    settings: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    kind: EvidenceKind = EvidenceKind.REPORT


def first_difference(
    place: Place,
    name: str,
    expected: torch.Tensor,
    actual: torch.Tensor,
    wrong: torch.Tensor | None = None,
) -> VerificationError | None:
    """Describe the entries that are `wrong`, by default unequal."""
    wrong = expected != actual if wrong is None else wrong
    count = int(wrong.sum())
    if not count:
        return None
    index = int(wrong.flatten().byte().argmax())
    row, column = divmod(index, wrong.shape[1] if wrong.ndim > 1 else 1)
    values = expected.flatten()[index].item(), actual.flatten()[index].item()
    return VerificationError(*place, name, row, column, *values, count)

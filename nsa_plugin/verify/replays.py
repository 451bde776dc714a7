"""Run the checks that belong to each graph replay, count them, and dump the first failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from nsa_plugin.verify.dump import save_dump
from nsa_plugin.verify.report import VerificationError

Check = Callable[[], None]


class _Pending(NamedTuple):
    kind: str
    checks: Sequence[Check]


class ReplayVerifier:
    """Checks are queued while a replay is prepared, and run by `after_replay`."""

    def __init__(self, every: int, dump_dir: Path) -> None:
        self.every, self.dump_dir = every, dump_dir
        self.replays = 0
        self.verified: Counter[str] = Counter()
        """The replays that passed, by kind."""
        self._seen: Counter[Hashable] = Counter()
        self._pending: dict[Hashable, _Pending] = {}

    def is_due(self, owner: Hashable) -> bool:
        """Whether to check this turn. Owners count apart, or N = 3 would see one EAGLE phase."""
        self._seen[owner] += 1
        return (self._seen[owner] - 1) % self.every == 0

    def expect(self, owner: Hashable, kind: str, checks: Sequence[Check]) -> None:
        """Queue checks, in place of any from `owner` that no replay followed."""
        self._pending[owner] = _Pending(kind, checks)

    def after_replay(self) -> None:
        self.replays += 1
        pending, self._pending = list(self._pending.values()), {}
        try:
            for _, checks in pending:
                for check in checks:
                    check()
        except VerificationError as error:
            try:
                error.dump_path = save_dump(error, self.dump_dir)
            except OSError as cause:
                lost = f"no dump was written: {cause}"
                error.note = f"{error.note}; {lost}" if error.note else lost
            raise
        if pending:
            self.verified[pending[0].kind] += 1

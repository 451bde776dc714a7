"""Run the checks that belong to each graph replay, count them, and report those that fail."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from nsa_plugin import counters
from nsa_plugin.verify import origin
from nsa_plugin.verify.dump import save_dump
from nsa_plugin.verify.report import VerificationError

Check = Callable[[], None]
MOST_REPORTS = 20
"""That one worker logs and dumps. Later mismatches are only counted."""
logger = logging.getLogger("nsa_plugin")


class _Pending(NamedTuple):
    kind: str
    checks: Sequence[Check]


class ReplayVerifier:
    """Checks are queued while a replay is prepared, and run by `after_replay`."""

    def __init__(self, every: int, dump_dir: Path, stop_on_mismatch: bool = True) -> None:
        self.every, self.dump_dir, self.stop_on_mismatch = every, dump_dir, stop_on_mismatch
        self.replays = self.mismatches = 0
        self.verified: Counter[str] = Counter()
        """The replays that passed, by kind."""
        self.verified_calls: Counter[str] = Counter()
        """The kernel calls outside graphs that passed, by op."""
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
        counters.REPLAYS.add()
        pending, self._pending = list(self._pending.values()), {}
        if pending and self._passes([check for each in pending for check in each.checks]):
            self.verified[pending[0].kind] += 1

    def check_call(self, op: str, check: Check) -> None:
        if self._passes([check]):
            self.verified_calls[op] += 1

    def _passes(self, checks: Sequence[Check]) -> bool:
        counters.CHECKS.add()
        try:
            for check in checks:
                check()
        except VerificationError as error:
            self.mismatches += 1
            counters.MISMATCHES.add()
            if self.mismatches <= MOST_REPORTS:
                self._report(error)
            if self.stop_on_mismatch:
                raise
            return False
        return True

    def _report(self, error: VerificationError) -> None:
        error.origin = origin.describe()
        try:
            error.dump_path = save_dump(error, self.dump_dir)
        except OSError as cause:
            lost = f"no dump was written: {cause}"
            error.note = f"{error.note}; {lost}" if error.note else lost
        if not self.stop_on_mismatch:
            logger.error("nsa_plugin found a mismatch, and keeps serving: %s", error)
            if self.mismatches == MOST_REPORTS:
                logger.error("nsa_plugin: further mismatches are counted, but not reported")

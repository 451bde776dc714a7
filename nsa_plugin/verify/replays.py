"""Run the checks that belong to each graph replay, count them, and report those that fail."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from nsa_plugin import counters
from nsa_plugin.verify import origin
from nsa_plugin.verify.comparison import Comparison, Verdict
from nsa_plugin.verify.dump import save_dump
from nsa_plugin.verify.report import VerificationError

Check = Callable[[], Sequence[Comparison]]
"""It starts its comparisons on the device, and returns them without waiting."""
MAX_REPORTS = 20
"""One worker logs and dumps this many mismatches. Later ones are only counted."""
logger = logging.getLogger("nsa_plugin")


class _Pending(NamedTuple):
    kind: str
    checks: Sequence[Check]


class ReplayVerifier:
    """Checks are queued while a replay is prepared, and run by `after_replay`.

    A wait for the device costs the host its lead over the GPU. So unless every replay is checked,
    a verdict is read after a later replay, once it has arrived.
    """

    def __init__(
        self,
        every: int,
        dump_dir: Path,
        stop_on_mismatch: bool = True,
        around_checks: Callable[[], AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        """The references are computed inside `around_checks()`."""
        self._around_checks = around_checks
        self.every, self.dump_dir, self.stop_on_mismatch = every, dump_dir, stop_on_mismatch
        self.replays = self.mismatches = 0
        self.broken_checks = 0
        """The checks that raised an error of their own, and so have no verdict."""
        self.verified: Counter[str] = Counter()
        """The replays that passed, by kind."""
        self.verified_calls: Counter[str] = Counter()
        """The kernel calls outside graphs that passed, by op."""
        self._seen: Counter[Hashable] = Counter()
        self._delays: dict[Hashable, int] = {}
        self._pending: dict[Hashable, _Pending] = {}
        self._awaited: deque[tuple[Counter[str], str, Verdict]] = deque()

    @property
    def is_sampling(self) -> bool:
        """Whether some replays go unchecked."""
        return self.every > 1

    def is_due(self, owner: Hashable, delay: int = 0) -> bool:
        """Whether to check this turn. Owners count apart, or N = 3 would see one EAGLE phase."""
        self._seen[owner] += 1
        return (self._seen[owner] - 1 - delay) % self.every == 0

    def is_replay_due(self, owner: Hashable) -> bool:
        """Each owner gets another round, because the host's lead hides only one's checks."""
        return self.is_due(owner, self._delays.setdefault(owner, len(self._delays)))

    def expect(self, owner: Hashable, kind: str, checks: Sequence[Check]) -> None:
        """Queue checks, in place of any from `owner` that no replay followed."""
        self._pending[owner] = _Pending(kind, checks)

    def after_replay(self) -> None:
        self.replays += 1
        counters.REPLAYS.add()
        pending, self._pending = list(self._pending.values()), {}
        if pending:
            with self.reporting():
                verdict = self._run([check for each in pending for check in each.checks])
                self._awaited.append((self.verified, pending[0].kind, verdict))
        while self._awaited and (not self.is_sampling or self._awaited[0][2].has_arrived()):
            passed, kind, verdict = self._awaited.popleft()
            with self.reporting():
                verdict.confirm()
                passed[kind] += 1

    def check_call(self, op: str, check: Check) -> None:
        with self.reporting():
            self._run([check]).confirm()
            self.verified_calls[op] += 1

    def check_between_replays(self, op: str, check: Check) -> None:
        """Like `check_call`, but the verdict is read after a later replay."""
        with self.reporting():
            self._awaited.append((self.verified_calls, op, self._run([check])))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Count and report what a check raises. Only with `stop_on_mismatch` does it go further."""
        try:
            yield
        except VerificationError as error:
            self.mismatches += 1
            counters.MISMATCHES.add()
            if self.mismatches <= MAX_REPORTS:
                self._report(error)
            if self.stop_on_mismatch:
                raise
        except Exception:
            self.broken_checks += 1
            counters.BROKEN_CHECKS.add()
            if self.stop_on_mismatch:
                raise
            if self.broken_checks <= MAX_REPORTS:
                logger.exception("nsa_plugin could not finish a check, and keeps serving")

    def _run(self, checks: Sequence[Check]) -> Verdict:
        counters.CHECKS.add()
        with self._around_checks():
            return Verdict([comparison for check in checks for comparison in check()])

    def _report(self, error: VerificationError) -> None:
        error.origin = origin.describe()
        try:
            error.dump_path = save_dump(error, self.dump_dir)
        except OSError as cause:
            lost = f"no dump was written: {cause}"
            error.note = f"{error.note}; {lost}" if error.note else lost
        if not self.stop_on_mismatch:
            logger.error("nsa_plugin found a mismatch, and keeps serving: %s", error)
            if self.mismatches == MAX_REPORTS:
                logger.error("nsa_plugin: further mismatches are counted, but not reported")

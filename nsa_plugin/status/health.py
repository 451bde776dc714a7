"""Sum up what a server's ranks say of the plugin."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any


class Verdict(enum.IntEnum):
    """Its value is the exit status. That is 2 where the server could not be asked."""

    OK = 0
    FINDINGS = 1
    FAST_PATH_OFF = 3


@dataclass(frozen=True)
class Worker:
    name: str
    version: str
    selected: bool
    fast: bool
    verifier: str
    mismatches: int
    broken_checks: int

    @property
    def has_findings(self) -> bool:
        return self.mismatches + self.broken_checks > 0


@dataclass(frozen=True)
class Health:
    sglang: str
    workers: list[Worker]
    """Those that have the plugin."""
    silent: list[str]
    """The ranks or data-parallel groups that report no plugin."""
    covers_all_ranks: bool
    """Release 0.4.0 and earlier report only the first rank of each data-parallel group."""
    active: list[str]
    left_to_sglang: dict[str, str]
    """Each feature that does not run, with the reason."""
    checks_passed: int
    """On the first rank of each data-parallel group."""

    @classmethod
    def of(cls, info: Any) -> Health:
        """Raise `ValueError` unless `info` is SGLang's reply to /server_info."""
        states = info.get("internal_states") if isinstance(info, dict) else None
        if not (states and isinstance(states, list)):
            raise ValueError(
                "the reply has no scheduler's state, so this is not an SGLang server. If it is a "
                "router, ask each server behind it"
            )
        try:
            return cls._of(str(info.get("version")), [each.get("nsa_plugin") for each in states])
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"the plugin's status is not in a known form: {error!r}") from error

    @classmethod
    def _of(cls, sglang: str, groups: list[Any]) -> Health:
        workers: dict[object, Worker] = {}  # the groups of data-parallel attention list each other
        silent, features = [], {}
        for group, own in enumerate(groups):
            if not own:
                silent.append(f"group {group}")
                continue
            for record in own.get("workers", ()):
                name = f"rank {record['rank']} (GPU {record['device']} of {record['host']})"
                workers[record["host"], record["pid"]] = _worker(name, record)
            if "workers" not in own:
                record = own | {"selected": bool(own["features"])}
                workers[group] = _worker(f"the first rank of group {group}", record)
            silent += [f"rank {rank}" for rank in own.get("silent_ranks", ())]
            for each in own["features"]:
                if not each["active"] or each["feature"] not in features:
                    features[str(each["feature"])] = None if each["active"] else str(each["reason"])
        present = list(filter(None, groups))
        tallies = (own.get(key, {}) for own in present for key in ("verified", "verified_calls"))
        return cls(
            sglang=sglang,
            workers=list(workers.values()),
            silent=list(dict.fromkeys(silent)),
            covers_all_ranks=all("workers" in own for own in present),
            active=[name for name, reason in features.items() if reason is None],
            left_to_sglang={name: why for name, why in features.items() if why is not None},
            checks_passed=sum(sum(tally.values()) for tally in tallies),
        )

    @property
    def without_fast_path(self) -> list[str]:
        return [*(worker.name for worker in self.workers if not worker.fast), *self.silent]

    @property
    def verdict(self) -> Verdict:
        if any(worker.has_findings for worker in self.workers):
            return Verdict.FINDINGS
        return Verdict.FAST_PATH_OFF if self.without_fast_path or not self.workers else Verdict.OK


def _worker(name: str, record: dict[str, Any]) -> Worker:
    return Worker(
        name,
        str(record["version"]),
        bool(record["selected"]),
        bool(record["fast"]),
        str(record["verifier"]),
        int(record.get("mismatches", 0)),
        int(record.get("broken_checks", 0)),
    )

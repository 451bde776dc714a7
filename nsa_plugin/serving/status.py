"""The start-up log, the status and the gauges. All are written from the features' reports."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from nsa_plugin import counters
from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.log import logger
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.stock import release
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.settings import Settings
from nsa_plugin.verify.replays import ReplayVerifier

VERSION = version("nsa-plugin")
IDLE = "idle, because nothing that it checks runs"


@dataclass(frozen=True)
class Summary:
    """What a worker runs. It is settled once the graphs are captured."""

    settings: Settings
    is_selected: bool
    is_fast: bool
    reports: Sequence[Report]
    verifier: str


def reports_of(models: Sequence[Model]) -> list[Report]:
    """Return the target's reports, and where a draft differs from it."""
    reports = [report for model in models[:1] for report in model.reports()]
    is_active = {report.feature: report.active for report in reports}
    for draft in models[1:]:
        reports += [r for r in draft.reports() if r.active and r.feature not in is_active]
        reports += [
            Report.left(f"the draft's {kind.name}", obstacle.reason)
            for kind, obstacle in draft.obstacles.items()
            if obstacle and is_active.get(kind.name)
        ]
    return list(dict.fromkeys(reports))


def token_table_bytes(backend: object) -> int:
    """Return what a backend's decode graphs keep for tables with a slot for each token."""
    buffers = (getattr(step, "decode_cuda_graph_metadata", {}) for step in steps_of(backend))
    return sum(table.nbytes for own in buffers if (table := own.get("page_table")) is not None)


def verifier_state(every: int, has_work: bool) -> str:
    if not every:
        return "off"
    if not has_work:
        return IDLE
    return "on" if every == 1 else f"on 1 in {every}"


def verifier_counts(verifier: ReplayVerifier) -> dict[str, object]:
    return {
        "replays": verifier.replays,
        "verified": dict(verifier.verified),
        "verified_calls": dict(verifier.verified_calls),
        "mismatches": verifier.mismatches,
        "broken_checks": verifier.broken_checks,
    }


def announce(summary: Summary) -> None:
    """The first line says whether the fast path is on. It warns if that was not asked for."""
    active = "".join(f"\n  active: {each.feature}" for each in summary.reports if each.active)
    if summary.is_fast:
        state, is_expected = "on", True
    elif summary.is_selected:
        nothing = "" if active else ", and nothing else is active"
        state = f"off{nothing}: {main_reason(summary.reports)}"
        is_expected = bool(active) and not summary.settings.fast
    else:
        is_expected = summary.verifier != IDLE
        audit = "only audits SGLang's own metadata" if is_expected else "cannot audit this server"
        state = f"off: the plugin is not selected, and {audit}"
    opening = f"nsa_plugin {'active' if active else 'not active'} on SGLang {release.SGLANG}"
    facts = f"plugin {VERSION}, verifier {summary.verifier}"
    log = logger.info if is_expected else logger.warning
    log(f"{opening}: the fast path is {state} ({facts}){active}{_left_to_stock(summary.reports)}")


def set_gauges(summary: Summary) -> None:
    counters.INFO.set(1, VERSION, str(release.SGLANG))
    counters.SELECTED.set(summary.is_selected)
    counters.FAST_PATH.set(summary.is_fast)
    counters.VERIFIER_INTERVAL.set(0 if summary.verifier == IDLE else summary.settings.verify_every)
    for report in summary.reports:
        counters.FEATURE_ACTIVE.set(report.active, report.feature)


def main_reason(reports: Sequence[Report]) -> str:
    """What keeps the whole fast path from a model is the reason that most features give."""
    reasons = Counter(report.reason for report in reports if not report.active)
    return max(reasons, key=reasons.__getitem__, default="it has no feature for this model")


def _left_to_stock(reports: Sequence[Report]) -> str:
    """Return a line for each reason, with all the features that it holds for."""
    by_reason = defaultdict(list)
    for report in reports:
        if not report.active:
            by_reason[report.reason].append(report.feature)
    return "".join(
        f"\n  left to stock: {'; '.join(features)} ({reason})"
        for reason, features in by_reason.items()
    )

"""The start-up log and the status. Both are written from the features' reports."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version

from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.log import logger
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.stock import release
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.verify.replays import ReplayVerifier

VERSION = version("nsa-plugin")
IDLE = "idle, because nothing that it checks runs"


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


def announce(is_selected: bool, reports: Sequence[Report], verifier: str) -> None:
    active = "".join(f"\n  active: {report.feature}" for report in reports if report.active)
    facts = f"verifier {verifier}, plugin version {VERSION}"
    if not is_selected and verifier == IDLE:
        logger.warning("nsa_plugin is not selected, and cannot audit this server: verifier idle")
    elif not is_selected:
        logger.info(f"nsa_plugin is not selected, and audits stock's metadata: {facts}")
    elif active:
        left = _left_to_stock(reports)
        logger.info(f"nsa_plugin active on SGLang {release.SGLANG}: {facts}{active}{left}")
    else:
        logger.warning(
            f"nsa_plugin {VERSION} is selected, but nothing of it is active on SGLang "
            f"{release.SGLANG}, and nothing is verified{_left_to_stock(reports)}"
        )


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

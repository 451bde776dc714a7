"""The start-up log. It is written from the adapters' reports, and from nothing else."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.log import logger
from nsa_plugin.serving.stock import release

IDLE = "idle, because nothing that it checks runs"


def verifier_state(every: int, has_work: bool) -> str:
    if not every:
        return "off"
    if not has_work:
        return IDLE
    return "on" if every == 1 else f"on 1 in {every}"


def announce(selected: bool, reports: Sequence[Report], verifier: str) -> None:
    active = "".join(f"\n  active: {report.feature}" for report in reports if report.active)
    left = "".join(f"\n  left to stock: {r.feature} ({r.reason})" for r in reports if not r.active)
    if not selected and verifier == IDLE:
        logger.warning("nsa_plugin is not selected, and cannot audit this server: verifier idle")
    elif not selected:
        logger.info(f"nsa_plugin is not selected, and audits stock's metadata: verifier {verifier}")
    elif active:
        logger.info(
            f"nsa_plugin active on SGLang {release.SGLANG}: verifier {verifier}{active}{left}"
        )
    else:
        logger.warning(
            f"nsa_plugin is selected, but nothing of it is active on SGLang {release.SGLANG}, "
            f"and nothing is verified{left}"
        )

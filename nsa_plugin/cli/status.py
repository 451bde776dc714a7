"""`nsa-plugin status`: what a running server has of the plugin, and what its verifier has found."""

from __future__ import annotations

import dataclasses
import json as json_format
import os
from collections.abc import Iterable

from nsa_plugin.cli.listing import by_reason, section
from nsa_plugin.settings import API_KEY
from nsa_plugin.status.address import Address
from nsa_plugin.status.client import server_info
from nsa_plugin.status.health import Health, Verdict

_WITHOUT_PLUGIN = (
    "Start it with --attention-backend nsa_plugin. If you did, look for nsa_plugin in its log."
)


def run(url: str, api_key: str | None, timeout: float, json: bool) -> int:
    address = Address.parse(url)
    key = (api_key or os.environ.get(API_KEY, "")).strip()  # a secret's file may end in a newline
    health = Health.of(server_info(address, key, timeout))
    if json:
        answer = {"url": str(address), "verdict": health.verdict.name.lower()}
        print(json_format.dumps(answer | dataclasses.asdict(health), indent=2))
    else:
        print("\n".join(_describe(address, health)))
    return health.verdict.value


def _describe(address: Address, health: Health) -> list[str]:
    if not health.workers:
        return [f"OFF: {address} runs SGLang {health.sglang} without the plugin.", _WITHOUT_PLUGIN]
    versions = _distinct(worker.version for worker in health.workers)
    findings = (
        f"{worker.name}: mismatches {worker.mismatches}, broken checks {worker.broken_checks}"
        for worker in health.workers
        if worker.has_findings
    )
    return [
        _headline(health),
        f"{address} runs nsa_plugin {versions} on SGLang {health.sglang}.",
        _fast_path(health),
        _verifier(health),
        *section("Findings, of which each rank's log has the reports:", findings),
        *section("Active:", health.active),
        *section("Left to SGLang:", by_reason(health.left_to_sglang)),
    ]


def _headline(health: Health) -> str:
    if health.verdict is Verdict.FINDINGS:
        return "FAILED: the verifier has found something."
    if health.verdict is Verdict.FAST_PATH_OFF:
        return "OFF: the server runs without the fast path."
    return "OK: the fast path is on, and nothing wrong has been reported."


def _fast_path(health: Health) -> str:
    if not any(worker.selected for worker in health.workers):
        return "The plugin is not the attention backend. It only audits SGLang's own metadata."
    if not any(worker.fast for worker in health.workers):
        return "The fast path is off, for the reasons below."
    if health.without_fast_path:
        return f"The fast path is off, or not reported, on {', '.join(health.without_fast_path)}."
    if not health.covers_all_ranks:
        return "The fast path is on. This server reports only the first rank of each group."
    return f"The fast path is on in every rank ({len(health.workers)})."


def _verifier(health: Health) -> str:
    state = _distinct(worker.verifier for worker in health.workers)
    if state == "off":
        return "The verifier is off, so nothing is checked."
    return f"The verifier is {state}. Checks that have passed: {health.checks_passed:,}."


def _distinct(texts: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(texts))

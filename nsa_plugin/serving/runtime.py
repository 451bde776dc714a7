"""The plugin's state in one worker: its adapters, its verifier, and what they report."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from nsa_plugin import counters
from nsa_plugin.serving import graphs, sampling
from nsa_plugin.serving.adapter import Adapter
from nsa_plugin.serving.compat import drafts, flags, release
from nsa_plugin.serving.families import FAMILIES
from nsa_plugin.serving.features import Feature, Report
from nsa_plugin.serving.hooks import around, warn_once
from nsa_plugin.serving.protocols import DraftFactory, ModelRunner, StateReply
from nsa_plugin.serving.selection import is_selected
from nsa_plugin.serving.status import announce, verifier_state
from nsa_plugin.settings import Settings
from nsa_plugin.verify import origin
from nsa_plugin.verify.replays import ReplayVerifier

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
START_UP_LINE = Feature("the start-up line", (f"{_SCHEDULER}.get_init_info",))
SERVER_INFO = Feature("the status in /server_info", (f"{_SCHEDULER}.get_internal_state",))
FEATURES = (
    START_UP_LINE,
    SERVER_INFO,
    graphs.VERIFIER,
    sampling.FUSED_SOFTMAX,
    *(feature for family in FAMILIES for feature in family.features),
)


@functools.cache
def runtime() -> Runtime:
    return Runtime(Settings.from_env())


class Runtime:
    def __init__(self, settings: Settings) -> None:
        release.require_supported()
        release.warn_if_unfamiliar()
        self.settings = settings
        self.adapters: dict[type[Adapter], Adapter] = {}
        self._exports_metrics = False
        self.softmax: sampling.FusedSoftmax | None = None
        self.watcher = self._start_watcher() if settings.verify_every else None
        for family in FAMILIES:
            for role, factory in family.draft_factories.items():
                if not Feature(role, (factory,)).obstacle():  # else its adapter says so
                    around(factory, functools.partial(self._serve_draft, family, role))
        # The scheduler sends its init info once graphs are captured, when what runs is known.
        self._hook(START_UP_LINE, self._announce_start)
        # So that /server_info shows what is active and how many replays were verified.
        self._hook(SERVER_INFO, self._add_status)

    def serve(
        self, family: type[Adapter], backend: object, runner: ModelRunner, role: str | None = None
    ) -> object:
        """Hand a new stock backend to its family's adapter, and return it."""
        if role is None:
            role = "draft_prefill" if getattr(runner, "is_draft_worker", False) else "target"
        if family not in self.adapters:
            self.adapters[family] = family(self.settings, self.watcher, is_selected(runner))
        if runner.server_args.enable_metrics and not self._exports_metrics:
            self._exports_metrics = True
            for tally in counters.TALLIES:
                tally.export(origin.worker())
        adapter = self.adapters[family]
        adapter.serve(backend, runner, role)
        adapter.backends[role] = backend
        if self.settings.fused_softmax and adapter.selected and not self.softmax:
            self.softmax = sampling.FusedSoftmax()
        return backend

    def reports(self) -> list[Report]:
        selected = [adapter for adapter in self.adapters.values() if adapter.selected]
        reports = [report for adapter in selected for report in adapter.reports()]
        if self.softmax:
            reports.append(Report.running(sampling.FUSED_SOFTMAX.name))
        return reports

    def announce(self) -> None:
        selected = any(adapter.selected for adapter in self.adapters.values())
        announce(selected, self.reports(), self._verifier_state())

    def status(self) -> dict[str, object]:
        adapters = self.adapters.values()
        status: dict[str, object] = {
            "backends": {
                role: type(backend).__name__
                for adapter in adapters
                for role, backend in adapter.backends.items()
            },
            "features": [dataclasses.asdict(report) for report in self.reports()],
            "verifier": self._verifier_state(),
            "token_table_bytes": sum(adapter.token_table_bytes() for adapter in adapters),
            "batches": {" ".join(key): count for key, count in counters.BATCHES.counts.items()},
        }
        if self.watcher:
            status["replays"] = self.watcher.verifier.replays
            status["verified"] = dict(self.watcher.verifier.verified)
            status["verified_calls"] = dict(self.watcher.verifier.verified_calls)
            status["mismatches"] = self.watcher.verifier.mismatches
        if self.softmax:
            status["fused_softmax_calls"] = self.softmax.calls
        return status

    def _start_watcher(self) -> graphs.GraphWatcher:
        if flags.uses_glue_graph():
            raise ValueError(
                "NSA_PLUGIN_VERIFY cannot be combined with SGLANG_ENABLE_METADATA_GLUE_GRAPH: "
                "that graph replays the refresh without running the code that checks it"
            )
        settings = self.settings
        verifier = ReplayVerifier(
            settings.verify_every, settings.dump_dir, settings.stop_on_mismatch
        )
        return graphs.GraphWatcher(verifier)

    def _verifier_state(self) -> str:
        has_work = any(adapter.is_verified() for adapter in self.adapters.values())
        return verifier_state(self.settings.verify_every, has_work)

    @staticmethod
    def _hook(feature: Feature, hook: Callable[..., Any]) -> None:
        if obstacle := feature.obstacle():
            warn_once(f"{feature.name} is missing: {obstacle}")
        else:
            (seam,) = feature.seams
            around(seam, hook)

    def _serve_draft(
        self,
        family: type[Adapter],
        role: str,
        create_stock: Callable[[DraftFactory], object],
        factory: DraftFactory,
    ) -> object:
        created = create_stock(factory)
        self.serve(family, drafts.backend_in(created), factory.draft_model_runner, role)
        return created

    def _announce_start(self, get_info: Callable[..., object], *args: object) -> object:
        self.announce()
        return get_info(*args)

    def _add_status(self, get_state: Callable[..., StateReply], *args: object) -> StateReply:
        reply = get_state(*args)
        reply.internal_state["nsa_plugin"] = self.status()
        return reply

"""The plugin's state in one worker: its adapters, its verifier, and what they report."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from nsa_plugin import counters
from nsa_plugin.serving import softmax
from nsa_plugin.serving.families import FAMILIES
from nsa_plugin.serving.family import Adapter
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.flags import is_selected
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.status import announce, verifier_state
from nsa_plugin.serving.stock import changes, drafts, flags, invariance, release
from nsa_plugin.serving.stock.graphs import LARGE_GRAPHS
from nsa_plugin.serving.stock.protocols import DraftFactory, ModelRunner, StateReply
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.verifier import graphs
from nsa_plugin.settings import Settings
from nsa_plugin.verify import origin
from nsa_plugin.verify.replays import ReplayVerifier

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_READY = wraps(
    f"{_SCHEDULER}.get_init_info", "...", "It is called once graphs are captured, so we log then."
)
_STATE = wraps(f"{_SCHEDULER}.get_internal_state", "...", "It puts our status in /server_info.")
START_UP_LOG = Feature("the start-up log", (_READY,))
SERVER_INFO = Feature("the status in /server_info", (_STATE,))


def all_features() -> list[Feature]:
    """Return every feature of the plugin. This imports their code, and much of SGLang."""
    neutral = [START_UP_LOG, SERVER_INFO, graphs.VERIFIER, softmax.FUSED_SOFTMAX, LARGE_GRAPHS]
    return neutral + [feature for family in FAMILIES for feature in family.features()]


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
        self.softmax: softmax.FusedSoftmax | None = None
        self.watcher = self._start_watcher() if settings.verify_every else None
        for family in FAMILIES:
            for role, factory in family.draft_factories.items():
                if not factory.obstacle():  # else its adapter says so
                    changes.wrap(factory, functools.partial(self._serve_draft, family, role))
        self._hook(START_UP_LOG, self._finish_start_up)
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
            self.softmax = softmax.FusedSoftmax()
        return backend

    def reports(self) -> list[Report]:
        selected = [adapter for adapter in self.adapters.values() if adapter.selected]
        reports = [report for adapter in selected for report in adapter.reports()]
        if self.softmax:
            reports.append(Report.running(softmax.FUSED_SOFTMAX.name))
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
            "fast": any(adapter.is_fast() for adapter in adapters),
            "verifier": self._verifier_state(),
            "token_table_bytes": sum(adapter.token_table_bytes() for adapter in adapters),
            "batches": {" ".join(key): count for key, count in counters.BATCHES.counts.items()},
        }
        for adapter in adapters:
            status |= adapter.status()
        if self.watcher:
            status["replays"] = self.watcher.verifier.replays
            status["verified"] = dict(self.watcher.verifier.verified)
            status["verified_calls"] = dict(self.watcher.verifier.verified_calls)
            status["mismatches"] = self.watcher.verifier.mismatches
            status["broken_checks"] = self.watcher.verifier.broken_checks
        if self.softmax:
            status["fused_softmax_calls"] = self.softmax.calls
        return status

    def _start_watcher(self) -> graphs.GraphWatcher:
        if flags.is_on("SGLANG_ENABLE_METADATA_GLUE_GRAPH"):
            raise ValueError(
                "NSA_PLUGIN_VERIFY cannot be combined with SGLANG_ENABLE_METADATA_GLUE_GRAPH: "
                "that graph replays the refresh without running the code that checks it"
            )
        verifier = ReplayVerifier(
            self.settings.verify_every,
            self.settings.dump_dir,
            self.settings.stop_on_mismatch,
            around_checks=invariance.torchs_own_operators,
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
            changes.wrap(seam, hook)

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

    def _finish_start_up(self, get_info: Callable[..., object], *args: object) -> object:
        for adapter in self.adapters.values():
            adapter.after_capture()
        self.announce()
        return get_info(*args)

    def _add_status(self, get_state: Callable[..., StateReply], *args: object) -> StateReply:
        reply = get_state(*args)
        reply.internal_state["nsa_plugin"] = self.status()
        return reply

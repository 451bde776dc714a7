"""The plugin's state in one worker: its models, its verifier, and what they report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from nsa_plugin import counters
from nsa_plugin.serving import status
from nsa_plugin.serving.families import FOUNDATION, family_of
from nsa_plugin.serving.family import Family
from nsa_plugin.serving.feature import Obstacle, Report
from nsa_plugin.serving.graphs.default import withdraw_unused_graphs
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.pipeline import leave_room_for_receives
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.stock import changes, release
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.factories import Factory
from nsa_plugin.serving.stock.protocols import ModelRunner, StateReply
from nsa_plugin.serving.stock.seam import first_misfit, wraps
from nsa_plugin.serving.verifier.graphs import GraphWatcher, start_watcher
from nsa_plugin.serving.verifier.metadata import MetadataWatcher
from nsa_plugin.serving.workers import Workers
from nsa_plugin.settings import Settings
from nsa_plugin.verify import origin

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_READY = wraps(
    f"{_SCHEDULER}.get_init_info", "...", "It is called once graphs are captured, so we log then."
)
_STATE = wraps(f"{_SCHEDULER}.get_internal_state", "...", "It puts our status in /server_info.")
HOOKS = {"the start-up log": _READY, "the status in /server_info": _STATE}
current: Runtime | None = None
"""It is made when stock is about to build this worker's first backend."""
_hooked: set[Factory] = set()


def serve(build: Callable[[], object], runner: ModelRunner, role: str, is_selected: bool) -> None:
    global current
    if current is None:
        misfit = first_misfit(FOUNDATION)
        family = None if misfit else family_of(runner.model_config)
        if family is None:  # the flags have refused this, unless only the verifier led here
            warn_once(f"cannot audit this server: {misfit or 'it does not serve this model'}")
            build()
            return
        settings = Settings.from_env()
        current = Runtime(family, settings, start_watcher(settings, is_selected), is_selected)
    current.serve(build, runner, role)


class Runtime:
    def __init__(
        self, family: Family, settings: Settings, watcher: GraphWatcher | None, is_selected: bool
    ) -> None:
        """Unless the plugin `is_selected`, it only lets `watcher` audit stock."""
        self.family, self.settings, self.watcher = family, settings, watcher
        self.is_selected = is_selected
        self.backends: dict[str, object] = {}
        """By role, every backend that stock built, taken over or not."""
        self.models: dict[int, Model] = {}
        """By the identity of its runner, the target and then each draft."""
        self._runners: list[int] = []
        self._declined: dict[str, str] = {}
        self._audits: list[MetadataWatcher] = []
        self._workers: Workers | None = None

    def serve(self, build: Callable[[], object], runner: ModelRunner, role: str) -> None:
        """Have stock build a backend, and hand that to the family."""
        launch = Launch.of_runner(runner, self.settings)
        if not self.backends:
            self._start(launch)
        backend = self.backends[role] = build()
        misfit = first_misfit(self.family.seams)
        if reason := misfit or self.family.foreign(backend):
            self._decline(launch, f"the {role} backend", Obstacle(reason, is_misfit=bool(misfit)))
            if id(runner) not in self.models:
                agreement.abstain(self._topic(runner))
        else:
            self._take(backend, launch, runner)
        if role == "target":
            withdraw_unused_graphs(runner.server_args, self.models.get(id(runner)))

    def reports(self) -> list[Report]:
        if not self.is_selected:
            return []
        declined = [Report.left(name, reason) for name, reason in self._declined.items()]
        never = self.family.left_to_stock if self.models else ()
        return [*status.reports_of(list(self.models.values())), *never, *declined]

    def status(self) -> dict[str, object]:
        models = self.models.values()
        features = [feature for model in models for feature in model.features.values()]
        entries: dict[str, object] = {
            "version": status.VERSION,
            "backends": {role: type(backend).__name__ for role, backend in self.backends.items()},
            "features": [dataclasses.asdict(report) for report in self.reports()],
            "fast": self._is_fast(),
            "verifier": self._verifier_state(),
            "token_table_bytes": sum(map(status.token_table_bytes, self.backends.values())),
            "batches": {" ".join(key): count for key, count in counters.BATCHES.counts.items()},
        }
        for feature in features:
            entries |= feature.status()
        if group := next((model.group for model in models), None):
            entries["ranks"] = group.report()
        if self._workers:
            entries |= self._workers.status()
        return entries | (status.verifier_counts(self.watcher.verifier) if self.watcher else {})

    def finish_start_up(self) -> None:
        for model in self.models.values():
            for feature in model.features.values():
                feature.after_capture()
        summary = status.Summary(
            self.settings, self.is_selected, self._is_fast(), self.reports(), self._verifier_state()
        )
        status.announce(summary)
        status.set_gauges(summary)
        self._workers = Workers(summary, self.watcher.verifier if self.watcher else None)

    def _start(self, launch: Launch) -> None:
        if not release.is_familiar():
            warn_once(
                f"no server has been run on SGLang {release.SGLANG}, only on "
                f"{', '.join(release.SERVED)}. Try it with NSA_PLUGIN_VERIFY=1 first."
            )
        leave_room_for_receives(launch)
        if launch.flags.enable_metrics:
            counters.export(origin.worker())
        for (name, seam), hook in zip(HOOKS.items(), (_finish_start_up, _add_status), strict=True):
            if misfit := seam.misfit():
                warn_once(f"{name} is missing: {misfit}")
            else:
                changes.wrap(seam, hook)
        self._hook_draft_factories(launch)

    def _hook_draft_factories(self, launch: Launch) -> None:
        factories, named = (
            self.family.draft_factories,
            launch.flags.speculative_draft_attention_backend,
        )
        if named is not None and not self.family.runs_under(named):
            self._declined["the draft model"] = f"on {named}, as requested"
        if misfit := first_misfit(factory.seam for factory in factories):
            if launch.flags.speculative_num_draft_tokens:
                self._decline(launch, "the draft model", Obstacle(misfit, is_misfit=True))
            return
        for factory in set(factories) - _hooked:
            factory.hook(_serve_draft)
            _hooked.add(factory)

    def _take(self, backend: object, launch: Launch, runner: ModelRunner) -> None:
        if self.is_selected:
            if id(runner) not in self.models:
                first, topic = steps_of(backend)[0], self._topic(runner)
                model = self.family.start(launch, runner, first, self.watcher, topic)
                self.models[id(runner)] = model
            self.family.take_over(backend, self.models[id(runner)])
        if self.watcher and (audit := self.family.audit(backend, self.watcher.verifier)):
            self._audits.append(audit)

    def _decline(self, launch: Launch, what: str, obstacle: Obstacle) -> None:
        if self.is_selected:
            self.family.stop_if_asked_for(launch, what, obstacle)
        self._declined[what] = obstacle.reason
        warn_once(f"left to stock, and not verified: {what} ({obstacle.reason})")

    def _topic(self, runner: ModelRunner) -> str:
        """Ranks give a model the same name, whichever earlier ones they took over."""
        if id(runner) not in self._runners:
            self._runners.append(id(runner))
        return f"model {self._runners.index(id(runner))}"

    def _is_fast(self) -> bool:
        return any(kind.switch for model in self.models.values() for kind in model.features)

    def _verifier_state(self) -> str:
        has_work = self.watcher is not None and (
            self._is_fast()
            or self.watcher.has_recordings()
            or any(audit.has_graphs() for audit in self._audits)
        )
        return status.verifier_state(self.settings.verify_every, has_work)


def _serve_draft(build: Callable[[], object], runner: ModelRunner, role: str) -> None:
    if current is None:
        build()
    else:
        current.serve(build, runner, role)


def _finish_start_up(get_info: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    if current:
        current.finish_start_up()
    return get_info(*args, **kwargs)


def _add_status(get_state: Callable[..., StateReply], *args: Any, **kwargs: Any) -> StateReply:
    reply = get_state(*args, **kwargs)
    if current:
        reply.internal_state["nsa_plugin"] = current.status()
    return reply

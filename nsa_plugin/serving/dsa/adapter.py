"""Which of the DSA backend's features we take, given this SGLang and these flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from nsa_plugin.serving.adapter import DETERMINISTIC, Adapter, refuse_determinism
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.compat import flags
from nsa_plugin.serving.dsa import seams
from nsa_plugin.serving.dsa.protocols import steps_of
from nsa_plugin.serving.dsa.seams import DRAFT_METADATA, REPLAY_METADATA, SLOT_GATHERING
from nsa_plugin.serving.features import Report
from nsa_plugin.serving.protocols import HfConfig, ModelRunner, ResolvedFlags
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginBackend, PluginDraftBackend
    from nsa_plugin.serving.dsa.fast import FastPath
    from nsa_plugin.serving.dsa.watch import MetadataWatcher
    from nsa_plugin.serving.graphs import GraphWatcher


class DsaAdapter(Adapter):
    models = "DeepSeek-V3.2, GLM-5"
    backend_names = ("dsa", "nsa")
    features = seams.FEATURES
    draft_factories: ClassVar[Mapping[str, str]] = seams.DRAFT_FACTORIES

    def __init__(self, settings: Settings, watcher: GraphWatcher | None, selected: bool) -> None:
        super().__init__(settings, watcher, selected)
        self._target: PluginBackend | None = None
        self._draft: PluginDraftBackend | None = None
        self._fast: dict[str, FastPath] = {}
        """By model: "target" or "draft"."""
        self._draft_backend_flag: str | None = None
        self._metadata_watchers: list[MetadataWatcher] = []

    @staticmethod
    def recognises(config: HfConfig) -> bool:
        from sglang.srt.configs.model_config import is_deepseek_dsa

        return is_deepseek_dsa(config)

    @staticmethod
    def check_flags(resolved: ResolvedFlags, settings: Settings) -> None:
        """Whatever stock serves, we serve or leave to it. But we promise determinism ourselves."""
        if not resolved.enable_deterministic_inference:
            return
        if settings.fused_softmax:
            refuse_determinism(
                "NSA_PLUGIN_FUSED_SOFTMAX has not been shown to be invariant in a server"
            )
        draft = resolved.speculative_draft_attention_backend
        if draft not in (None, *DsaAdapter.backend_names):
            refuse_determinism(f"the draft model would run on {draft}")

    @staticmethod
    def add_graphs(resolved: ResolvedFlags, settings: Settings) -> None:
        if "prefill" in settings.fast:
            from nsa_plugin.serving.dsa.graph_sizes import add_large_graphs

            add_large_graphs(resolved)

    def serve(self, backend: Any, runner: ModelRunner, role: str) -> None:
        deterministic = self.selected and flags.is_deterministic()
        if self.watcher:
            REPLAY_METADATA.require("NSA_PLUGIN_VERIFY")
        if deterministic or (self.selected and self.settings.fast):
            for feature in (REPLAY_METADATA, DRAFT_METADATA):
                feature.require(DETERMINISTIC if deterministic else "NSA_PLUGIN_FAST")
        if not self.can_run(REPLAY_METADATA):
            return
        speculates = steps_of(backend)[0].speculative_num_draft_tokens
        if speculates and not self.can_run(DRAFT_METADATA) and role != "target":
            return
        if obstacle := self._obstacle(backend):
            if deterministic:
                refuse_determinism(f"the {role} backend is stock's ({obstacle})")
            self.decline(f"the {role} backend", obstacle)
            return
        if self.selected:
            self._take_over(backend, role)
            if self.settings.fast or deterministic:
                self._speed_up(backend, runner, deterministic)
            self._draft_backend_flag = runner.server_args.speculative_draft_attention_backend
        if self.watcher:
            from nsa_plugin.serving.dsa.watch import MetadataWatcher

            watcher = MetadataWatcher(self.watcher.verifier, backend, strict=self.selected)
            self._metadata_watchers.append(watcher)

    def reports(self) -> list[Report]:
        reports = self._metadata_reports(self._target) if self._target else []
        if self._target and "target" in self._fast:
            reports += self._fast_reports(self._target.has_graphs())
        elif self._target:
            reports.append(Report.left("attention and the indexer", "NSA_PLUGIN_FAST is off"))
        if self._draft_backend_flag not in (None, *self.backend_names):
            reason = f"on {self._draft_backend_flag}, as requested"
            reports.append(Report.left("the draft model", reason))
        return reports + self.declined()

    def is_verified(self) -> bool:
        is_fast = any(r.active for fast in self._fast.values() for r in fast.choice.reports())
        return is_fast or any(watcher.has_graphs() for watcher in self._metadata_watchers)

    def token_table_bytes(self) -> int:
        steps = [step for backend in self.backends.values() for step in steps_of(backend)]
        tables = [getattr(s, "decode_cuda_graph_metadata", {}).get("page_table") for s in steps]
        return sum(table.nbytes for table in tables if table is not None)

    @staticmethod
    def _obstacle(backend: object) -> str | None:
        from sglang.srt.layers.attention import dsa_backend as stock

        known = (stock.DeepseekSparseAttnBackend, stock.DeepseekSparseAttnMultiStepBackend)
        if type(backend) not in known:
            return f"it is a {type(backend).__name__}"
        return compat.foreign_layout(steps_of(backend)[0])

    def _take_over(self, backend: Any, role: str) -> None:
        from nsa_plugin.serving.dsa.backend import PluginBackend, PluginDraftBackend

        steps: list[Any] = steps_of(backend)
        for step in steps:
            step.__class__ = PluginBackend
            step.setup(self.watcher, not step.use_fused_topk and self.can_run(SLOT_GATHERING))
        if backend is not steps[0]:
            backend.__class__ = PluginDraftBackend
            backend.setup(self.settings.share_steps)
            self._draft = backend
        elif role == "target":
            self._target = self._target or backend

    def _speed_up(self, backend: Any, runner: ModelRunner, deterministic: bool) -> None:
        from nsa_plugin.serving.dsa.choice import Choice
        from nsa_plugin.serving.dsa.fast import FastPath

        steps, model = steps_of(backend), "draft" if runner.is_draft_worker else "target"
        if model not in self._fast:
            choice = Choice(steps[0], runner, self.settings.fast, deterministic)
            self._fast[model] = FastPath(choice, steps[0], self.watcher)
        for step in steps:
            self._fast[model].take_over(step)

    def _fast_reports(self, has_graphs: bool) -> list[Report]:
        """The target's, and what the draft leaves to stock besides."""
        reports = self._fast["target"].reports(has_graphs)
        active = {report.feature for report in reports if report.active}
        drafts = self._fast["draft"].choice.reports() if "draft" in self._fast else []
        return reports + [
            Report.left(f"the draft's {report.feature}", report.reason)
            for report in drafts
            if not report.active and report.feature in active
        ]

    def _metadata_reports(self, target: PluginBackend) -> list[Report]:
        reports = []
        if target.has_graphs():
            reports.append(Report.running(REPLAY_METADATA.name))
            if reader := target.token_table_reader():
                reports.append(Report.left("the token table", f"kept for {reader}"))
            else:
                reports.append(Report.running("no token table"))
            reports.append(Report.left("metadata outside decode graphs", "it is not replayed"))
        else:
            reports.append(Report.left("all metadata", seams.NO_DECODE_GRAPHS))
        if target.gathers_slots:
            reports.append(Report.running(SLOT_GATHERING.name))
        if self._draft and self._draft.has_graphs():
            how = "share" if self._draft.shares_buffers else "have their own"
            reports.append(Report.running(f"draft steps {how} buffers"))
        return reports

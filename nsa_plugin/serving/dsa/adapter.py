"""Which of the DSA backend's features we take, given this SGLang and these flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from nsa_plugin.serving.dsa import stock as compat
from nsa_plugin.serving.dsa.metadata.features import (
    DRAFT_FACTORIES,
    DRAFT_METADATA,
    REPLAY_METADATA,
    SLOT_GATHERING,
)
from nsa_plugin.serving.family import Adapter, refuse_determinism
from nsa_plugin.serving.feature import (
    DETERMINISTIC,
    NO_DECODE_GRAPHS,
    Feature,
    Report,
    reports_with_draft,
)
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner, ResolvedFlags
from nsa_plugin.serving.stock.seam import Seam
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.metadata.backend import PluginBackend, PluginDraftBackend
    from nsa_plugin.serving.verifier.graphs import GraphWatcher
    from nsa_plugin.serving.verifier.metadata import MetadataWatcher

_POOLED_TOPK_VARIES = f"with {compat.POOLED_KEYS} top-k is stock's, whose order varies by run"
_LEFT_WHEN_POOLED = (
    Report.left("all metadata", compat.POOLED_KEYS),
    Report.left("the indexer's front", compat.POOLED_KEYS),
    Report.left("top-k", "stock's also expands the pooled keys to tokens, in the same launch"),
)


class DsaAdapter(Adapter):
    models = "DeepSeek-V3.2, GLM-5"
    backend_names = ("dsa", "nsa")
    draft_factories: ClassVar[Mapping[str, Seam]] = DRAFT_FACTORIES

    def __init__(self, settings: Settings, watcher: GraphWatcher | None, selected: bool) -> None:
        super().__init__(settings, watcher, selected)
        self._target: PluginBackend | None = None
        self._draft: PluginDraftBackend | None = None
        self._draft_backend_flag: str | None = None
        self._pools_keys = False
        self._metadata_watchers: list[MetadataWatcher] = []

    @staticmethod
    def recognises(config: HfConfig) -> bool:
        from sglang.srt.configs.model_config import is_deepseek_dsa

        return is_deepseek_dsa(config)

    @staticmethod
    def features() -> list[Feature]:
        from nsa_plugin.serving.dsa.fast import FEATURES, POOLED_FEATURES

        kinds = dict.fromkeys((*FEATURES, *POOLED_FEATURES))
        fast = [Feature(feature.name, feature.seams) for feature in kinds]
        return [REPLAY_METADATA, DRAFT_METADATA, SLOT_GATHERING, *fast]

    @staticmethod
    def check_flags(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        """Whatever stock serves, we serve or leave to it. But what was asked for must fit."""
        if settings.verify_every:
            REPLAY_METADATA.require("NSA_PLUGIN_VERIFY")
        if settings.fast or resolved.enable_deterministic_inference:
            from nsa_plugin.serving.dsa import fast

            fast.require_seams(config, settings, resolved.enable_deterministic_inference)
        if resolved.enable_deterministic_inference and compat.config_pools_keys(config):
            refuse_determinism(_POOLED_TOPK_VARIES)
        DsaAdapter.refuse_what_varies(resolved, settings)

    @staticmethod
    def add_graphs(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        if "prefill" in settings.fast:
            from nsa_plugin.serving.stock.graphs import add_large_graphs

            add_large_graphs(resolved)

    def serve(self, backend: Any, runner: ModelRunner, role: str) -> None:
        deterministic = self.selected and flags.is_deterministic()
        if self.watcher:
            REPLAY_METADATA.require("NSA_PLUGIN_VERIFY")
        if deterministic:
            DRAFT_METADATA.require(DETERMINISTIC)
        if obstacle := self._obstacle(backend):
            if deterministic:
                refuse_determinism(f"the {role} backend is stock's ({obstacle})")
            self.decline(f"the {role} backend", obstacle)
            return
        self._pools_keys = compat.pools_keys(steps_of(backend)[0])
        if self._pools_keys and deterministic:
            refuse_determinism(_POOLED_TOPK_VARIES)
        if self._pools_keys and not (self.selected and self.settings.fast):
            self.decline(f"the {role} backend", compat.POOLED_KEYS)
        has_seams = not self._pools_keys and self._has_metadata_seams(backend, role)
        if self.selected:
            if has_seams:
                self._take_metadata(backend, role)
            self._speed_up(backend, runner, deterministic)
            self._draft_backend_flag = runner.server_args.speculative_draft_attention_backend
        if self.watcher and has_seams:
            from nsa_plugin.serving.dsa.metadata.watch import DsaMetadataWatcher

            watcher = DsaMetadataWatcher(self.watcher.verifier, backend, strict=self.selected)
            self._metadata_watchers.append(watcher)

    def reports(self) -> list[Report]:
        reports = self._metadata_reports(self._target) if self._target else []
        if "target" in self.fast:
            reports += reports_with_draft(self.fast)
            reports += _LEFT_WHEN_POOLED if self._pools_keys else ()
        elif self._target or self._pools_keys:
            reports.append(Report.left("attention and the indexer", "NSA_PLUGIN_FAST is off"))
        if self._draft_backend_flag not in (None, *self.backend_names):
            reason = f"on {self._draft_backend_flag}, as requested"
            reports.append(Report.left("the draft model", reason))
        return reports + self.declined()

    def is_verified(self) -> bool:
        return self.is_fast() or any(watcher.has_graphs() for watcher in self._metadata_watchers)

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

    def _has_metadata_seams(self, backend: object, role: str) -> bool:
        if not self.can_run(REPLAY_METADATA):
            return False
        speculates = steps_of(backend)[0].speculative_num_draft_tokens
        return not speculates or self.can_run(DRAFT_METADATA) or role == "target"

    def _take_metadata(self, backend: object, role: str) -> None:
        from nsa_plugin.serving.dsa.metadata.backend import PluginBackend, PluginDraftBackend

        steps = [changes.subclass(step, PluginBackend) for step in steps_of(backend)]
        for step in steps:
            step.setup(self.watcher, not step.use_fused_topk and self.can_run(SLOT_GATHERING))
        if backend is not steps[0]:
            self._draft = changes.subclass(backend, PluginDraftBackend)
            self._draft.setup(self.settings.share_steps)
        elif role == "target":
            self._target = self._target or steps[0]

    def _speed_up(self, backend: object, runner: ModelRunner, deterministic: bool) -> None:
        steps, model = steps_of(backend), "draft" if runner.is_draft_worker else "target"
        if not (self.settings.fast or deterministic):
            from nsa_plugin.serving.ranks.agreement import announce_default

            announce_default(model)
            return
        from nsa_plugin.serving.dsa import fast

        if model not in self.fast:
            self.fast[model] = fast.start(steps[0], runner, self.settings, self.watcher)
        for step in steps:
            fast.take_over(step, self.fast[model])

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
            reports.append(Report.left("all metadata", NO_DECODE_GRAPHS))
        if target.gathers_slots:
            reports.append(Report.running(SLOT_GATHERING.name))
        if self._draft and self._draft.has_graphs():
            how = "share" if self._draft.shares_buffers else "have their own"
            reports.append(Report.running(f"draft steps {how} buffers"))
        return reports

"""Which of the DSA backend's features we take, given this SGLang and these flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from nsa_plugin.serving.adapter import Adapter
from nsa_plugin.serving.compat import drafts
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.dsa.protocols import steps_of
from nsa_plugin.serving.features import Feature, Report, members
from nsa_plugin.serving.protocols import HfConfig, ModelRunner, ResolvedFlags
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginBackend, PluginDraftBackend
    from nsa_plugin.serving.dsa.watch import MetadataWatcher
    from nsa_plugin.serving.graphs import GraphWatcher

MODULE = "sglang.srt.layers.attention.dsa_backend"
BACKEND = f"{MODULE}.DeepseekSparseAttnBackend"
_DRAFT_FACTORIES = {
    "draft": f"{drafts.FACTORY}._create_dsa_decode_backend",
    "draft_extend": f"{drafts.FACTORY}._create_dsa_prefill_backend",
}

REPLAY_METADATA = Feature(
    "fused replay metadata",
    members(
        BACKEND,
        "init_cuda_graph_state",
        "init_forward_metadata_out_graph",
        "_build_paged_mqa_schedule_2d_ctx_lens",
        "_refresh_paged_mqa_schedule_metadata",
        "_build_topk_v2_plan",
        "_compute_flashmla_metadata",
    )
    + members(
        f"{MODULE}.DSAMetadata",
        *compat.FIELD_NAMES.values(),
        "flashmla_metadata",
        "paged_mqa_ctx_lens_2d",
    )
    + members(MODULE, "DSAFlashMLAMetadata"),
)
DRAFT_METADATA = Feature(
    "the draft's replay metadata",
    (
        *_DRAFT_FACTORIES.values(),
        f"{MODULE}.DeepseekSparseAttnMultiStepBackend.init_forward_metadata_out_graph",
    ),
)
SLOT_GATHERING = Feature(
    "slots gathered through the page table",
    members(BACKEND, "_get_fused_topk_page_table", "get_topk_transform_method"),
)


class DsaAdapter(Adapter):
    models = "DeepSeek-V3.2, GLM-5"
    backend_names = ("dsa", "nsa")
    features = (REPLAY_METADATA, DRAFT_METADATA, SLOT_GATHERING)
    draft_factories: ClassVar[Mapping[str, str]] = _DRAFT_FACTORIES

    def __init__(self, settings: Settings, watcher: GraphWatcher | None, selected: bool) -> None:
        super().__init__(settings, watcher, selected)
        self._target: PluginBackend | None = None
        self._draft: PluginDraftBackend | None = None
        self._draft_backend_flag: str | None = None
        self._metadata_watchers: list[MetadataWatcher] = []

    @staticmethod
    def recognises(config: HfConfig) -> bool:
        from sglang.srt.configs.model_config import is_deepseek_dsa

        return is_deepseek_dsa(config)

    @staticmethod
    def check_flags(flags: ResolvedFlags, settings: Settings) -> None:
        """Whatever stock serves, we serve or leave to it."""

    def serve(self, backend: Any, runner: ModelRunner, role: str) -> None:
        if self.watcher:
            REPLAY_METADATA.require("NSA_PLUGIN_VERIFY")
        if not self.can_run(REPLAY_METADATA):
            return
        speculates = steps_of(backend)[0].speculative_num_draft_tokens
        if speculates and not self.can_run(DRAFT_METADATA) and role != "target":
            return
        if obstacle := self._obstacle(backend):
            self.decline(f"the {role} backend", obstacle)
            return
        if self.selected:
            self._take_over(backend, role)
            self._draft_backend_flag = runner.server_args.speculative_draft_attention_backend
        if self.watcher:
            from nsa_plugin.serving.dsa.watch import MetadataWatcher

            watcher = MetadataWatcher(self.watcher.verifier, backend, strict=self.selected)
            self._metadata_watchers.append(watcher)

    def reports(self) -> list[Report]:
        reports = self._metadata_reports(self._target) if self._target else []
        reports.append(Report.left("attention", "the plugin has no kernel for it"))
        if self._draft_backend_flag not in (None, *self.backend_names):
            reason = f"on {self._draft_backend_flag}, as requested"
            reports.append(Report.left("the draft model", reason))
        return reports + self.declined()

    def is_verified(self) -> bool:
        return any(watcher.has_graphs() for watcher in self._metadata_watchers)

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
            reports.append(Report.left("all metadata", "no decode CUDA graph was captured"))
        if target.gathers_slots:
            reports.append(Report.running(SLOT_GATHERING.name))
        if self._draft and self._draft.has_graphs():
            how = "share" if self._draft.shares_buffers else "have their own"
            reports.append(Report.running(f"draft steps {how} buffers"))
        return reports

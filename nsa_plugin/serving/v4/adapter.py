"""What we take of DeepSeek-V4 and V4.1, given this SGLang, this model and these flags."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nsa_plugin.serving.family import Adapter, refuse_determinism
from nsa_plugin.serving.feature import DETERMINISTIC, Feature, Report, reports_with_draft
from nsa_plugin.serving.stock import changes, drafts, flags, release
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner, ResolvedFlags
from nsa_plugin.serving.stock.seam import calls, overrides
from nsa_plugin.serving.v4 import stock as compat
from nsa_plugin.serving.v4.stock import BACKEND
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.v4.backend import PluginV4Backend
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

_STEP = "It tells us the batch and the layer, which stock does not pass on to the compressor."
COMPRESSOR = Feature(
    "fused compressor",
    (
        *(
            overrides(f"{BACKEND}.{name}", "x, forward_batch, layer_id, compressor", _STEP)
            for name in ("forward_unified", "forward_core_compressor", "forward_indexer_compressor")
        ),
        overrides(
            f"{BACKEND}._forward_compress_all_in_one",
            "kv_score_buffer, kv_score_input, ape, head_dim, norm, freqs_cis_cache, kv_cache, "
            "is_indexer, rotate, compress_ratio, page_size, out_loc, use_fp4_indexer, bf16_store, "
            "kv_scale_cache?, rope_cache?, kv_layout?, fp8_2buff?, kv_cache_rope?",
            "One kernel pools, normalises, rotates and stores.",
            mirrored=True,
        ),
        overrides(f"{BACKEND}.init_forward_metadata", "forward_batch", "A batch is counted."),
        overrides(
            f"{BACKEND}.init_forward_metadata_out_graph",
            "forward_batch, in_capture",
            "A replay is counted.",
        ),
        overrides(
            f"{BACKEND}.prepare_forward_metadata_for_breakable_cuda_graph_replay",
            "capture_metadata, forward_batch, ...",
            "A prefill graph's replay is counted.",
        ),
        calls(f"{BACKEND}._get_paged_compress_metadata", "compress_ratio", "It has stock's plan."),
    ),
)
RATIOS = {4, 128}
_LACKING = "our compressor lacks it"


class V4Adapter(Adapter):
    models = "DeepSeek-V4"
    backend_names = ("dsv4",)

    def __init__(self, settings: Settings, watcher: GraphWatcher | None, selected: bool) -> None:
        super().__init__(settings, watcher, selected)
        self._target: PluginV4Backend | None = None
        self._ratios: set[int] = set()

    @staticmethod
    def recognises(config: HfConfig) -> bool:
        from sglang.srt.configs.model_config import is_deepseek_v4

        return is_deepseek_v4(config)

    @staticmethod
    def features() -> list[Feature]:
        from nsa_plugin.serving.v4.fast import FEATURES

        return [COMPRESSOR, *(Feature(feature.name, feature.seams) for feature in FEATURES)]

    @staticmethod
    def check_flags(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        if resolved.enable_deterministic_inference:
            from nsa_plugin.serving.v4.deterministic import prepare

            V4Adapter.refuse_what_varies(resolved, settings)
            COMPRESSOR.require(DETERMINISTIC)
            if obstacle := prepare(config):
                refuse_determinism(obstacle)
        if settings.fast or resolved.enable_deterministic_inference:
            from nsa_plugin.serving.v4.fast import require_seams

            require_seams(config, settings, resolved.enable_deterministic_inference)
        if resolved.speculative_adaptive:
            most = drafts.most_adaptive_tokens(resolved)
            _require_draft_depth(most, f"--speculative-adaptive may draft {most} tokens")
        _require_draft_depth(resolved.speculative_num_draft_tokens)

    @staticmethod
    def add_graphs(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        if settings.fast >= {"prefill", "indexer"}:
            from nsa_plugin.serving.v4.default_graphs import turn_graphs_on

            turn_graphs_on(resolved, config)

    def serve(self, backend: Any, runner: ModelRunner, role: str) -> None:
        if not self.selected or not self.can_run(COMPRESSOR):
            return
        from nsa_plugin.serving.v4.backend import PluginV4Backend

        deterministic = flags.is_deterministic()
        if type(backend) is not PluginV4Backend.__base__:
            if deterministic:
                refuse_determinism(f"the {role} backend is a {type(backend).__name__}")
            self.decline(f"the {role} backend", f"it is a {type(backend).__name__}")
            return
        _require_draft_depth(backend.speculative_num_draft_tokens)
        changes.subclass(backend, PluginV4Backend).setup(self.watcher, invariant=deterministic)
        self._speed_up(backend, runner, deterministic)
        if role == "target":
            self._target = self._target or backend
            self._ratios = set(getattr(runner.model_config.hf_config, "compress_ratios", ())) - {0}

    def reports(self) -> list[Report]:
        reports = self._compressor_reports(self._target) if self._target else []
        if self.fast:
            reports += reports_with_draft(self.fast)
        else:
            reports.append(
                Report.left("attention, the indexer and their metadata", "NSA_PLUGIN_FAST is off")
            )
        return reports + self.declined()

    def is_verified(self) -> bool:
        return self.is_fast() or (self.watcher is not None and self.watcher.has_recordings())

    def _speed_up(self, backend: object, runner: ModelRunner, deterministic: bool) -> None:
        model = "draft" if runner.is_draft_worker else "target"
        if not (self.settings.fast or deterministic):
            from nsa_plugin.serving.ranks.agreement import announce_default

            announce_default(model)
        elif model not in self.fast:
            from nsa_plugin.serving.v4 import fast

            self.fast[model] = fast.start(backend, runner, self.settings, self.watcher)

    def _compressor_reports(self, target: PluginV4Backend) -> list[Report]:
        from nsa_plugin.serving.v4.backend import MAX_PREFILL

        reports = [Report.left(variant, _LACKING) for variant in target.uncovered]
        reports += [Report.left(f"ratio {n}", _LACKING) for n in sorted(self._ratios - RATIOS)]
        if target.is_ragged and self.watcher:
            reason = "they may overwrite state that they read, so they cannot be verified"
            reports.append(Report.left("checking ragged verify steps", reason))
        # A cache format shows itself in the first step, which graph capture has run by now.
        if self._ratios & RATIOS and (target.has_compressed or not target.uncovered):
            long_steps = f"ratio-128 steps above {MAX_PREFILL:,} tokens"
            reports.append(Report.running(COMPRESSOR.name))
            if not flags.is_deterministic():
                reports.append(Report.left(long_steps, "it is faster"))
        return reports


def _require_draft_depth(draft_tokens: int | None, source: str = "") -> None:
    limit = compat.draft_limit()
    if draft_tokens and draft_tokens > limit.tokens:
        source = source or f"--speculative-num-draft-tokens is {draft_tokens}"
        raise ValueError(
            f"{source}, but nsa_plugin serves DeepSeek-V4 "
            f"on SGLang {release.SGLANG} with at most {limit.tokens}: {limit.reason}"
        )

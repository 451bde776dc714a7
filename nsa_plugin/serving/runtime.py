"""The plugin's state in one worker: which backends are ours, who watches them, what to report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nsa_plugin.serving import versions
from nsa_plugin.serving.hooks import around, logger, warn_once
from nsa_plugin.serving.selection import is_selected
from nsa_plugin.settings import Settings

versions.require_supported()
versions.require_seams()

# These subclass stock's, so they can only be imported once its seams are known to be there.
from nsa_plugin.serving.buffers import steps_of  # noqa: E402
from nsa_plugin.serving.dsa import PluginBackend, PluginDraftBackend  # noqa: E402
from nsa_plugin.serving.sampling import FusedSoftmax  # noqa: E402
from nsa_plugin.serving.v4 import LONGEST_PREFILL, PluginV4Backend  # noqa: E402
from nsa_plugin.serving.watch import GraphWatcher, MetadataWatcher  # noqa: E402
from nsa_plugin.verify.replays import ReplayVerifier  # noqa: E402

_OURS = {ours.__base__: ours for ours in (PluginBackend, PluginDraftBackend, PluginV4Backend)}


@functools.cache
def runtime() -> Runtime:
    return Runtime(Settings.from_env())


class Runtime:
    def __init__(self, settings: Settings) -> None:
        if versions.SGLANG not in versions.RUN:
            warn_once(
                f"SGLang {versions.SGLANG} has every seam that the plugin needs, but has not been "
                f"run with it (only {' and '.join(map(str, versions.RUN))} have). "
                "Try it with NSA_PLUGIN_VERIFY=1 first."
            )
        if settings.verify_every and versions.uses_glue_graph():
            raise ValueError(
                "NSA_PLUGIN_VERIFY cannot be combined with SGLANG_ENABLE_METADATA_GLUE_GRAPH: "
                "that graph replays the refresh without running the code that checks it"
            )
        self.settings = settings
        self.backends: dict[str, Any] = {}
        self.softmax: FusedSoftmax | None = None
        self.watcher: GraphWatcher | None = None
        if settings.verify_every:
            self.watcher = GraphWatcher(ReplayVerifier(settings.verify_every, settings.dump_dir))
        for role, factory in zip(("draft", "draft_extend"), versions.DRAFT_FACTORIES, strict=True):
            # The draft factories name stock's classes instead of asking the registry.
            around(factory, functools.partial(self._serve_draft, role))
        # So that /server_info shows what is active and how many replays were verified.
        around(versions.SERVER_INFO, self._add_status)

    def serve(self, backend: Any, runner: Any, role: str | None = None) -> Any:
        """Turn a new stock backend into ours if the plugin is selected, and watch it if asked.

        Replacing the class of a finished object keeps us clear of stock's constructors, whose
        arguments change by release, and keeps its `isinstance` checks true.
        """
        role = role or ("draft_prefill" if getattr(runner, "is_draft_worker", False) else "target")
        ours, steps = _OURS.get(type(backend)), getattr(backend, "attn_backends", [])
        foreign = versions.foreign_layout(steps[0] if steps else backend)
        if ours is None or foreign:
            warn_once(f"left to stock, and not verified: {foreign or type(backend).__name__}")
        elif is_selected(runner):
            for step in steps:
                step.__class__ = PluginBackend
                step.setup(self.watcher)
            backend.__class__ = ours
            backend.setup(self.settings.share_steps if steps else self.watcher)
        if self.watcher and ours in (PluginBackend, PluginDraftBackend) and not foreign:
            MetadataWatcher(self.watcher.verifier, backend, strict=is_selected(runner))
        if self.settings.fused_softmax and is_selected(runner) and not self.softmax:
            self.softmax = FusedSoftmax()
        if role == "target" and role not in self.backends:
            logger.info("%s", self._describe(backend, runner))
        self.backends[role] = backend
        return backend

    def _serve_draft(self, role: str, create_stock: Callable[[Any], Any], factory: Any) -> Any:
        created = create_stock(factory)
        self.serve(versions.backend_in(created), factory.draft_model_runner, role)
        return created

    def _describe(self, backend: Any, runner: Any) -> str:
        every = self.settings.verify_every
        verifier = {0: "verifier off", 1: "verifier on"}.get(every, f"verifier on 1 in {every}")
        if not is_selected(runner):
            if isinstance(backend, tuple(_OURS)) and hasattr(backend, "dsa_index_topk"):
                return f"nsa_plugin is not selected, and audits stock's metadata: {verifier}"
            return "nsa_plugin is not selected, and cannot audit this backend: nothing is verified"
        active, stock = [], ["attention itself"]
        if isinstance(backend, PluginV4Backend):
            active.append("fused compressor")
            stock += ["V4 metadata, and the draft layer, which has no compressor"]
            stock += [f"{name}, which our compressor lacks" for name in backend.uncovered()]
            stock += [f"ratio-128 steps above {LONGEST_PREFILL:,} tokens, where it is faster"]
        elif isinstance(backend, PluginBackend):
            reader = backend.token_table_reader()
            active.append("fused replay metadata")
            active.append(f"token table kept for {reader}" if reader else "no token table")
            if not backend.use_fused_topk and not reader:
                active.append("slots gathered through the page table")
            if backend.speculative_num_draft_tokens:
                own_chain = getattr(runner.model_config.hf_config, versions.OWN_CHAIN, False)
                shared = self.settings.share_steps and not own_chain
                active.append(f"draft steps {'share' if shared else 'have their own'} buffers")
            stock.append("the metadata of prefill and of batches without a graph")
        if name := getattr(runner.server_args, "speculative_draft_attention_backend", None):
            stock += [f"the draft model, on {name} as requested"] * (name not in ("dsa", "nsa"))
        active += ["fused softmax"] * bool(self.softmax) + [verifier]
        return (
            f"nsa_plugin active on SGLang {versions.SGLANG}: {', '.join(active)}. "
            f"Left to stock: {'; '.join(stock)}."
        )

    def status(self) -> dict[str, Any]:
        steps = [step for backend in self.backends.values() for step in steps_of(backend)]
        tables = [getattr(s, "decode_cuda_graph_metadata", {}).get("page_table") for s in steps]
        status: dict[str, Any] = {
            "backends": {role: type(backend).__name__ for role, backend in self.backends.items()},
            "token_table_bytes": sum(table.nbytes for table in tables if table is not None),
        }
        if self.watcher:
            status["replays"] = self.watcher.verifier.replays
            status["verified"] = dict(self.watcher.verifier.verified)
        if self.softmax:
            status["fused_softmax_calls"] = self.softmax.calls
        return status

    def _add_status(self, get_state: Callable[..., Any], *args: Any) -> Any:
        reply = get_state(*args)
        reply.internal_state["nsa_plugin"] = self.status()
        return reply

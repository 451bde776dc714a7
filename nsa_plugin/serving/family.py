"""What a model family provides. The runtime and the flags know families by this alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NoReturn

from nsa_plugin.serving.feature import DETERMINISTIC, FastPath, Feature, Report
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock.protocols import HfConfig, ModelRunner, ResolvedFlags
from nsa_plugin.serving.stock.seam import Seam
from nsa_plugin.settings import Settings

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher


def refuse_determinism(cause: str) -> NoReturn:
    raise ValueError(f"nsa_plugin cannot honour {DETERMINISTIC}: {cause}")


class Adapter(ABC):
    """Takes over one family's backends in one worker, and reports what it took.

    Every SGLang process imports the adapters, so they import their backends only when used.
    """

    models: ClassVar[str]
    """The family's models, as operators call them."""
    backend_names: ClassVar[tuple[str, ...]]
    """Stock's names for the family's backend."""
    draft_factories: ClassVar[Mapping[str, Seam]] = {}
    """By role, the methods that build the draft's backends without asking the registry."""

    def __init__(self, settings: Settings, watcher: GraphWatcher | None, selected: bool) -> None:
        """Unless it is `selected`, an adapter only lets `watcher` audit stock."""
        self.settings, self.watcher, self.selected = settings, watcher, selected
        self.backends: dict[str, object] = {}
        """By role, every backend that was served, taken over or not."""
        self.fast: dict[str, FastPath] = {}
        """The fast features by model: "target" or "draft"."""
        self._declined: dict[str, str] = {}

    @staticmethod
    @abstractmethod
    def recognises(config: HfConfig) -> bool:
        """Whether the model is of this family."""

    @staticmethod
    @abstractmethod
    def features() -> list[Feature]:
        """Return everything that we can take over for the family."""

    @staticmethod
    @abstractmethod
    def check_flags(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        """Raise for what the plugin cannot serve. This runs before any weights are loaded."""

    @classmethod
    def refuse_what_varies(cls, resolved: ResolvedFlags, settings: Settings) -> None:
        """Under deterministic inference, raise for what no family can make invariant."""
        if not resolved.enable_deterministic_inference:
            return
        if settings.fused_softmax:
            refuse_determinism(
                "NSA_PLUGIN_FUSED_SOFTMAX has not been shown to be invariant in a server"
            )
        draft = resolved.speculative_draft_attention_backend
        if draft not in (None, *cls.backend_names):
            refuse_determinism(f"the draft model would run on {draft}")

    @staticmethod  # noqa: B027 (most families need none)
    def add_graphs(resolved: ResolvedFlags, config: HfConfig, settings: Settings) -> None:
        """Add to the graphs that SGLang would capture. The operator has left those to it."""

    @abstractmethod
    def serve(self, backend: object, runner: ModelRunner, role: str) -> None:
        """Turn a new stock backend into ours, and have it watched if the verifier is on."""

    def after_capture(self) -> None:
        """Finish starting, now that the graphs have taken their memory."""
        for fast in self.fast.values():
            fast.after_capture()

    @abstractmethod
    def reports(self) -> list[Report]:
        """Say what runs and what is left to stock. This is asked once graphs are captured."""

    @abstractmethod
    def is_verified(self) -> bool:
        """Whether the verifier has anything to check."""

    def is_fast(self) -> bool:
        """Whether any feature of `NSA_PLUGIN_FAST` runs."""
        return any(fast.active for fast in self.fast.values())

    def status(self) -> dict[str, object]:
        """Return the family's own entries for /server_info."""
        group = self.fast["target"].model.group if "target" in self.fast else None
        return {"ranks": group.report()} if group else {}

    def token_table_bytes(self) -> int:
        return 0

    def decline(self, feature: str, reason: str) -> None:
        """Leave something to stock that would have been ours, and warn of it."""
        self._declined[feature] = reason
        warn_once(f"left to stock, and not verified: {feature} ({reason})")

    def declined(self) -> list[Report]:
        return [Report.left(feature, reason) for feature, reason in self._declined.items()]

    def can_run(self, feature: Feature) -> bool:
        """Whether a feature that is on by default has its seams. If not, it is declined."""
        if obstacle := feature.obstacle():
            self.decline(feature.name, obstacle)
        return not obstacle

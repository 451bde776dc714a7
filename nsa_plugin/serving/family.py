"""What a model family declares, and the one start-up that every family's models go through."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from nsa_plugin.serving.choice import Chooser
from nsa_plugin.serving.feature import Feature, Obstacle, Report, refuse, refuse_determinism
from nsa_plugin.serving.launch import Conflict, Launch
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.model import Model
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.softmax import FusedSoftmax
from nsa_plugin.serving.stock.factories import Factory
from nsa_plugin.serving.stock.protocols import ModelConfig, ModelRunner
from nsa_plugin.serving.stock.seam import Seam, first_misfit

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher
    from nsa_plugin.serving.verifier.metadata import MetadataWatcher
    from nsa_plugin.verify.replays import ReplayVerifier


class Family(ABC):
    """It has no state. What belongs to one loaded model is in its `Model`."""

    models: ClassVar[str]
    """The family's models, as operators call them."""
    backend_names: ClassVar[tuple[str, ...]]
    """Stock's names for the family's backend."""
    draft_factories: ClassVar[tuple[Factory, ...]] = ()
    seams: ClassVar[tuple[Seam, ...]]
    """What the family's backend class needs, whichever features run."""
    model: ClassVar[type[Model]]
    features: ClassVar[tuple[type[Feature], ...]]
    """Each comes after those that it needs."""
    conflicts: ClassVar[tuple[Conflict, ...]] = ()
    """What keeps the whole fast path from its models."""
    left_to_stock: ClassVar[tuple[Report, ...]] = ()
    """What operators might expect of us, and the family has no feature for."""
    stock_is_deterministic: ClassVar[bool] = False
    """Whether SGLang itself honours deterministic inference for the family's models."""
    leaves_determinism_to_stock: ClassVar[bool] = False
    """Whether we promise nothing beyond that."""

    @abstractmethod
    def recognises(self, model_config: ModelConfig) -> bool:
        """Whether the model is of this family."""

    @abstractmethod
    def foreign(self, backend: Any) -> str | None:
        """Say why a new backend of stock's is not one that ours can extend."""

    @abstractmethod
    def take_over(self, backend: Any, model: Any) -> None:
        """Turn a new backend of stock's into ours."""

    def audit(self, backend: Any, verifier: ReplayVerifier) -> MetadataWatcher | None:
        """Have the verifier check the replay metadata of a backend, be it ours or stock's."""
        return None

    def runs_under(self, backend_name: str) -> bool:
        """Whether stock builds the family's backend where its flags name this one."""
        return backend_name in self.backend_names

    def other_backend(self, flag: str, name: str | None) -> str | None:
        """Say why a flag cannot name this backend beside ours."""
        if name is None or self.runs_under(name):
            return None
        return f"serves prefill and decode together, and cannot be combined with {flag} {name}"

    def check(self, launch: Launch) -> None:
        """Raise for what was asked for and cannot be served. This needs no weights."""
        if launch.deterministic:
            self._refuse_what_varies(launch)
        if misfit := first_misfit(self.seams):
            return self.stop_if_asked_for(launch, "its backend", Obstacle(misfit, is_misfit=True))
        if launch.deterministic or launch.settings.demanded or launch.settings.fused_softmax:
            chooser = self.chooser(launch)
            for kind in self.all_features():
                if obstacle := kind.applies_to(launch) and chooser.by_flags(kind):
                    kind.stop_if_asked_for(launch, obstacle)

    def stop_if_asked_for(self, launch: Launch, what: str, obstacle: Obstacle) -> None:
        """This is called before a whole backend is left to stock."""
        if launch.deterministic and not self.leaves_determinism_to_stock:
            refuse_determinism(f"{what} is stock's ({obstacle.reason})")
        if obstacle.is_misfit and launch.settings.demanded:
            refuse("NSA_PLUGIN_FAST", what, obstacle.reason)

    def all_features(self) -> tuple[type[Feature], ...]:
        return (*self.features, FusedSoftmax)

    def chooser(self, launch: Launch) -> Chooser:
        return Chooser(launch, self.conflicts)

    def start(
        self,
        launch: Launch,
        runner: ModelRunner,
        backend: Any,
        watcher: GraphWatcher | None,
        topic: str,
    ) -> Model:
        """Choose a model's features, agree on them with the other ranks, and install them.

        `topic` names the model among the ranks.
        """
        model = self.model(launch, runner, backend, agreement.attention_group(), watcher)
        chooser = self.chooser(launch)
        chooser.choose(model, self.all_features())
        if difference := agreement.agree(model, topic):
            for kind in agreement.splitting(model):
                chooser.leave(model, kind, Obstacle(difference, is_misfit=True))
        for kind, obstacle in model.obstacles.items():
            if obstacle and obstacle.is_misfit:
                warn_once(f"left to stock: {kind.name} ({obstacle.reason})")
        for feature in model.features.values():
            feature.install()
        return model

    def _refuse_what_varies(self, launch: Launch) -> None:
        if launch.settings.fused_softmax:
            refuse_determinism(
                "NSA_PLUGIN_FUSED_SOFTMAX has not been shown to be invariant in a server"
            )
        draft = launch.flags.speculative_draft_attention_backend
        if draft is not None and not self.runs_under(draft):
            refuse_determinism(f"the draft model would run on {draft}")

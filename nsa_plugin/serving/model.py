"""What the features know of any loaded model, the target or a draft. Each family adds to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.serving.feature import Feature, Obstacle, Report
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.stock.protocols import ModelRunner
from nsa_plugin.serving.verifier.checks import Checks
from nsa_plugin.serving.verifier.spot_checks import SpotChecks

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

F = TypeVar("F", bound=Feature)


class Model(ABC):
    """What depends on stock's layers is looked up on first use, since not every model has it."""

    def __init__(
        self,
        launch: Launch,
        runner: ModelRunner,
        backend: Any,
        group: Group | None,
        watcher: GraphWatcher | None,
    ) -> None:
        """`backend` is the model's first. What may differ among them, each decides for itself."""
        self.launch, self.runner, self.backend = launch, runner, backend
        self.group, self.watcher = group, watcher
        self.deterministic = launch.deterministic
        self.device: torch.device = backend.req_to_token.device
        self.gpu = Gpu.of(self.device)
        self.ranks = Ranks(gpu=self.gpu)
        """What routes are made from. It is the same on all ranks, once they have agreed."""
        self.features: dict[type[Feature], Feature] = {}
        self.obstacles: dict[type[Feature], Obstacle | None] = {}
        """An entry for each feature that applies, which is None for those in `features`."""

    @classmethod
    def foreseen_backend(cls, launch: Launch) -> dict[str, object]:
        """Return the fields of stock's backend that follow from the launch, for `explain`."""
        return {}

    def get(self, kind: type[F]) -> F | None:
        """Return the feature if it runs."""
        return self.features.get(kind)  # type: ignore[return-value]

    def obstacle(self) -> str | None:
        """Say what keeps the whole fast path from this model."""
        return None if is_hopper(self.device) else "the kernels are for Hopper GPUs"

    def route_variables(self) -> dict[str, str]:
        """Return those of SGLang's variables that this family's routes depend on."""
        return {}

    @property
    @abstractmethod
    def attending_layers(self) -> list[int]:
        """The numbers of the layers whose attention the verifier samples."""

    @property
    @abstractmethod
    def selecting_layers(self) -> list[int]:
        """The numbers of the layers that run an indexer."""

    @cached_property
    def modules(self) -> list[Any]:
        return list(self.runner.model.modules())

    @cached_property
    def checks(self) -> Checks:
        return SpotChecks(self.watcher, lambda: self.attending_layers) if self.watcher else Checks()

    @cached_property
    def selection_checks(self) -> Checks:
        return SpotChecks(self.watcher, lambda: self.selecting_layers) if self.watcher else Checks()

    def reports(self) -> list[Report]:
        reports = []
        for kind, obstacle in self.obstacles.items():
            if obstacle:
                reports.append(Report.left(kind.name, obstacle.reason))
            else:
                reports += self.features[kind].reports()
        return reports

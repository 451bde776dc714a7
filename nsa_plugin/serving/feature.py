"""A feature, the seams that it needs, and the loop that chooses and installs the fast ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

from nsa_plugin.serving.stock.protocols import HfConfig
from nsa_plugin.serving.stock.seam import Seam

if TYPE_CHECKING:
    import torch

    from nsa_plugin.serving.ranks.group import Group

DETERMINISTIC = "--enable-deterministic-inference"
NO_DECODE_GRAPHS = "no decode CUDA graph was captured"


@dataclass(frozen=True)
class Report:
    feature: str
    active: bool
    reason: str = ""
    """Why the feature is left to stock."""

    @classmethod
    def running(cls, feature: str) -> Report:
        return cls(feature, True)

    @classmethod
    def left(cls, feature: str, reason: str) -> Report:
        return cls(feature, False, reason)

    @classmethod
    def unless(cls, feature: str, reason: str | None) -> Report:
        return cls.left(feature, reason) if reason else cls.running(feature)


@dataclass(frozen=True)
class Feature:
    name: str
    seams: tuple[Seam, ...]

    def obstacle(self) -> str | None:
        """Describe the first seam that does not fit this SGLang."""
        return next(filter(None, (seam.obstacle() for seam in self.seams)), None)

    def require(self, switch: str) -> None:
        """Stop if the feature cannot run. `switch` is how the operator asked for it."""
        if obstacle := self.obstacle():
            raise RuntimeError(f"{switch} needs {self.name}, which cannot run: {obstacle}")


class Model(Protocol):
    """A family's description of one loaded model, the target or the draft."""

    config: HfConfig
    deterministic: bool
    is_draft: bool
    device: torch.device
    group: Group | None

    def obstacle(self) -> str | None:
        """Say what keeps every fast feature from this model."""


M = TypeVar("M", bound=Model)
F = TypeVar("F", bound="FastFeature")


class FastFeature(Generic[M]):
    """One thing that `NSA_PLUGIN_FAST` takes over. An instance serves one model."""

    name: ClassVar[str]
    part: ClassVar[str]
    """The word that selects it in `NSA_PLUGIN_FAST`."""
    seams: ClassVar[tuple[Seam, ...]]

    def __init__(self, model: M, fast: FastPath[M]) -> None:
        self.model, self.fast = model, fast

    @staticmethod
    def mismatch(config: HfConfig) -> str | None:
        """Say why the feature is not for models of this config. Those need none of its seams."""
        return None

    def applies(self) -> bool:
        """Whether the deployment has the work at all. If not, the feature goes unmentioned."""
        return True

    def obstacle(self) -> str | None:
        """Say why the feature is left to stock. Earlier features have been chosen by now."""
        return None

    def install(self) -> None:
        """Change the model's layers. Every feature has been chosen by now."""

    def warm_up(self) -> None:
        """Compile every variant of the kernels that a worker can meet. This runs on a GPU only."""

    def after_capture(self) -> None:
        """Finish starting, now that the graphs have taken their memory."""

    def reports(self) -> list[Report]:
        """Say what runs, once graphs are captured."""
        return [Report.running(self.name)]


def parts_of(asked: frozenset[str], deterministic: bool) -> frozenset[str]:
    """Deterministic inference needs all our kernels. By default it has the exact parts too."""
    if not deterministic:
        return asked
    exact = asked or frozenset(["split", "metadata"])
    return exact | {"prefill", "decode", "indexer", "deterministic"}


def switch_of(deterministic: bool) -> str:
    """Return how the operator asked for the fast features."""
    return DETERMINISTIC if deterministic else "NSA_PLUGIN_FAST"


def require_seams(
    features: Sequence[type[FastFeature]], config: HfConfig, parts: frozenset[str], switch: str
) -> None:
    """Stop unless this SGLang fits the features that were asked for. It needs no weights."""
    for feature in features:
        if feature.part in parts and not feature.mismatch(config):
            Feature(feature.name, feature.seams).require(switch)


class FastPath(Generic[M]):
    """The fast features of one model."""

    def __init__(
        self, model: M, features: Sequence[type[FastFeature[M]]], parts: frozenset[str]
    ) -> None:
        """Choose, in the order given. Nothing is changed until `install`."""
        self.model = model
        self.active: dict[type, FastFeature[M]] = {}
        self.obstacles: dict[type[FastFeature[M]], str | None] = {}
        for kind in features:
            feature = kind(model, self)
            if not feature.applies():
                continue
            if kind.part not in parts:
                obstacle: str | None = f"NSA_PLUGIN_FAST does not list {kind.part}"
            else:
                obstacle = model.obstacle() or kind.mismatch(model.config) or feature.obstacle()
            self.obstacles[kind] = obstacle
            if not obstacle:
                self.active[kind] = feature

    def get(self, kind: type[F]) -> F | None:
        """Return the feature if it runs."""
        return self.active.get(kind)  # type: ignore[return-value]

    def install(self, warm_up: bool) -> None:
        for feature in self.active.values():
            feature.install()
            if warm_up:
                feature.warm_up()

    def after_capture(self) -> None:
        for feature in self.active.values():
            feature.after_capture()

    def reports(self) -> list[Report]:
        reports = []
        for kind, obstacle in self.obstacles.items():
            reports += (
                [Report.left(kind.name, obstacle)] if obstacle else self.active[kind].reports()
            )
        return reports


def reports_with_draft(by_model: Mapping[str, FastPath]) -> list[Report]:
    """Return the target's reports, and what the draft leaves to stock besides."""
    reports = by_model["target"].reports()
    active = {report.feature for report in reports if report.active}
    drafts = by_model["draft"].obstacles if "draft" in by_model else {}
    return reports + [
        Report.left(f"the draft's {feature.name}", obstacle)
        for feature, obstacle in drafts.items()
        if obstacle and feature.name in active
    ]

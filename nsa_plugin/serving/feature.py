"""A feature is one thing that we take over from stock. It declares what it needs to run.

One rule holds for all. A feature that does not fit is left to stock by name, and so are those that
need it. Only what the operator explicitly asked for stops the server.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, NoReturn, TypeVar

from nsa_plugin.serving.launch import Conflict, Launch
from nsa_plugin.serving.stock.seam import Seam

if TYPE_CHECKING:
    from nsa_plugin.serving.model import Model

DETERMINISTIC = "--enable-deterministic-inference"
NO_DECODE_GRAPHS = "no decode CUDA graph was captured"
M = TypeVar("M", bound="Model")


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


class Obstacle(NamedTuple):
    reason: str
    is_misfit: bool = False
    """Whether our code does not fit this SGLang or machine, where it was meant to run."""
    is_inherited: bool = False
    """Whether the cause lies with another feature, which this one needs."""


class Feature(Generic[M]):
    """An instance serves one loaded model."""

    name: ClassVar[str]
    switch: ClassVar[str | None]
    """Its word in `NSA_PLUGIN_FAST`. Without one it is no part of the fast path, and always on."""
    seams: ClassVar[tuple[Seam, ...]] = ()
    needs: ClassVar[tuple[type[Feature], ...]] = ()
    """Other features, which the family lists before this one."""
    conflicts: ClassVar[tuple[Conflict, ...]] = ()
    is_foreseeable: ClassVar[bool] = True
    """Whether it runs for the published models wherever their flags and config allow it.
    Otherwise `nsa-plugin explain` leaves the answer to the loaded model."""

    def __init__(self, model: M) -> None:
        self.model = model

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        """Whether the launch has the work at all. If not, the feature goes unmentioned."""
        return True

    def applies(self) -> bool:
        """The same, for what only the loaded model can tell."""
        return True

    def obstacle(self) -> str | None:
        """Give a reason that only the loaded model shows. Earlier features are chosen by now."""
        return None

    @classmethod
    def stop_if_asked_for(cls, launch: Launch, obstacle: Obstacle) -> None:
        """This is called before the feature is left to stock."""
        if obstacle.is_misfit and cls.switch in launch.settings.demanded:
            refuse("NSA_PLUGIN_FAST", cls.name, obstacle.reason)

    def warm_up(self) -> None:
        """Compile every variant of the kernels that a worker can meet. This runs on a GPU only."""

    def install(self) -> None:
        """Change the model's layers. Every feature is chosen by now."""

    def after_capture(self) -> None:
        """Finish starting, now that the graphs have taken their memory."""

    def reports(self) -> list[Report]:
        """Say what runs, once graphs are captured."""
        return [Report.running(self.name)]

    def status(self) -> dict[str, object]:
        """Return the feature's own entries for /server_info."""
        return {}


class DeterministicInference(Feature[M]):
    """A family's own names the features whose stock forms would follow the batch."""

    name, switch = "deterministic inference", "decode"

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return launch.deterministic

    @classmethod
    def stop_if_asked_for(cls, launch: Launch, obstacle: Obstacle) -> None:
        refuse_determinism(obstacle.reason)


def refuse(asked_by: str, what: str, reason: str) -> NoReturn:
    raise RuntimeError(f"{asked_by} needs {what}, which cannot run: {reason}")


class NotReproducibleError(ValueError):
    """A launch asks for deterministic inference, and we cannot promise it."""


def refuse_determinism(cause: str) -> NoReturn:
    raise NotReproducibleError(f"nsa_plugin cannot honour {DETERMINISTIC}: {cause}")

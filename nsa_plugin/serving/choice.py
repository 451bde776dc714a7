"""Which features run, by what each declares. The flags and the workers both decide here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from nsa_plugin.serving.feature import Feature, Obstacle
from nsa_plugin.serving.launch import Conflict, Launch
from nsa_plugin.serving.model import Model

Obstacles = Mapping[type[Feature], Obstacle | None]
"""It has an entry for each feature that applies, which is None if the feature runs."""


class Chooser:
    def __init__(self, launch: Launch, fast_conflicts: Sequence[Conflict]) -> None:
        """`fast_conflicts` keep the whole fast path from the family's models."""
        self._launch, self._fast_conflicts = launch, fast_conflicts

    def by_flags(self, kind: type[Feature], check_seams: bool = True) -> Obstacle | None:
        """Judge a feature before any weights load. To check seams is to import much of SGLang."""
        needs = [need for need in kind.needs if need.applies_to(self._launch)]
        return (
            self._conflict(kind)
            or _unmet(kind, {need: self.by_flags(need, check_seams) for need in needs})
            or (_misfit(kind) if check_seams else None)
        )

    def choose(self, model: Model, kinds: Sequence[type[Feature]]) -> None:
        """Fill in the model's features and obstacles. Nothing of SGLang's is changed yet."""
        for kind in kinds:
            feature = kind(model)
            try:
                if not (kind.applies_to(self._launch) and self._applies(feature)):
                    continue
                obstacle = self._by_model(model, feature)
            except Exception as error:  # a field of stock's is gone, or a kernel does not compile
                obstacle = Obstacle(f"{type(error).__name__}: {error}", is_misfit=True)
            if obstacle:
                self.leave(model, kind, obstacle)
            else:
                model.features[kind], model.obstacles[kind] = feature, None

    def leave(self, model: Model, kind: type[Feature], obstacle: Obstacle) -> None:
        kind.stop_if_asked_for(self._launch, obstacle)
        model.features.pop(kind, None)
        model.obstacles[kind] = obstacle

    def _by_model(self, model: Model, feature: Feature) -> Obstacle | None:
        kind = type(feature)
        if obstacle := self._conflict(kind):
            return obstacle
        if reason := kind.switch and self._ask(model.obstacle):
            return Obstacle(reason)
        if obstacle := _unmet(kind, model.obstacles) or _misfit(kind):
            return obstacle
        if reason := self._ask(feature.obstacle):
            return Obstacle(reason)
        self._warm_up(feature)
        return None

    # Only these three touch the loaded model, so `nsa-plugin explain` overrides only them.

    def _applies(self, feature: Feature) -> bool:
        return feature.applies()

    def _ask(self, obstacle: Callable[[], str | None]) -> str | None:
        return obstacle()

    def _warm_up(self, feature: Feature) -> None:
        if feature.model.device.type == "cuda":
            feature.warm_up()

    def _conflict(self, kind: type[Feature]) -> Obstacle | None:
        launch = self._launch
        if kind.switch and kind.switch not in launch.switches:
            state = f"does not list {kind.switch}" if launch.switches else "is off"
            return Obstacle(f"NSA_PLUGIN_FAST {state}")
        conflicts = (*self._fast_conflicts, *kind.conflicts) if kind.switch else kind.conflicts
        reason = next(filter(None, (conflict(launch) for conflict in conflicts)), None)
        return Obstacle(reason) if reason else None


def _unmet(kind: type[Feature], obstacles: Obstacles) -> Obstacle | None:
    """Of a chain of features that need each other, name only the one that has the cause."""
    for need in kind.needs:
        if obstacle := obstacles.get(need):
            if obstacle.is_inherited:
                return obstacle
            reason = f"it needs {need.name}: {obstacle.reason}"
            return obstacle._replace(reason=reason, is_inherited=True)
    return None


def _misfit(kind: type[Feature]) -> Obstacle | None:
    for seam in kind.seams:
        if reason := seam.misfit():
            return Obstacle(reason, is_misfit=not seam.is_too_new())
    return None

"""The places where SGLang builds attention backends. Each family lists those that build its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import DraftFactory, ModelRunner
from nsa_plugin.serving.stock.seam import Seam, wraps, writes

REGISTRY = writes(
    "sglang.srt.layers.attention.attention_registry.ATTENTION_BACKENDS",
    "Each backend that stock builds is handed to its family.",
)
Serve = Callable[[Callable[[], object], ModelRunner, str], None]
"""It takes a function that builds a stock backend, the model's runner, and the backend's role."""


class Factory(Protocol):
    @property
    def seam(self) -> Seam: ...

    def hook(self, serve: Serve) -> None:
        """From now on, leave it to `serve` to have each backend built."""


@dataclass(frozen=True)
class RegistryEntry:
    """It builds the backend that `--attention-backend NAME` asks for."""

    name: str
    seam: Seam = REGISTRY

    def hook(self, serve: Serve) -> None:
        def create(stock_create: Callable[[ModelRunner], object], runner: ModelRunner) -> object:
            return _served(serve, lambda: stock_create(runner), runner, role_of(runner))

        if self.name in REGISTRY.get():
            changes.wrap_entry(REGISTRY, self.name, create)


@dataclass(frozen=True)
class DraftMethod:
    """It builds one of EAGLE's backends without asking the registry."""

    seam: Seam
    role: str

    @classmethod
    def pair(cls, name: str) -> tuple[DraftMethod, ...]:
        """Return the methods for the draft's steps and its extend step, on stock's backend."""
        owner = "sglang.srt.speculative.draft_utils.DraftBackendFactory"
        reason = "The draft's backends are built without asking the registry."
        return (
            cls(wraps(f"{owner}._create_{name}_decode_backend", "", reason), "draft"),
            cls(wraps(f"{owner}._create_{name}_prefill_backend", "", reason), "draft_extend"),
        )

    def hook(self, serve: Serve) -> None:
        def create(stock_create: Callable[[DraftFactory], object], factory: DraftFactory) -> object:
            runner = factory.draft_model_runner
            return _served(serve, lambda: stock_create(factory), runner, self.role)

        changes.wrap(self.seam, create)


def role_of(runner: ModelRunner) -> str:
    """Return the role of the backend that a runner builds for itself."""
    return "draft_prefill" if getattr(runner, "is_draft_worker", False) else "target"


def _served(serve: Serve, create: Callable[[], object], runner: ModelRunner, role: str) -> object:
    """Return what `create` does. In newer releases, that may be a pair of a name and a backend."""
    created = None

    def build() -> object:
        nonlocal created
        created = create()
        return created[1] if isinstance(created, tuple) else created

    serve(build, runner, role)
    return created

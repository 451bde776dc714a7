"""Check the metadata that each replay reads, whether we or stock refreshed it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import decode_mode
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import Seam
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.replays import Check, ReplayVerifier
from nsa_plugin.verify.report import VerificationError

Addresses = list[dict[str, int]]
"""For each draft step, or else once: every buffer's address, by name."""


class MetadataWatcher(ABC):
    """Wraps the refresh of one backend, ours or stock's, or of all draft steps.

    The reference is computed here, before the replay: once that starts, the scheduler may change
    `req_to_token`. With `strict`, writes outside the live region are errors too; stock makes them.
    """

    def __init__(
        self, verifier: ReplayVerifier, backend: object, refresh: Seam, strict: bool
    ) -> None:
        self._verifier, self.strict = verifier, strict
        self.is_draft = hasattr(backend, "attn_backends")
        self._captured: dict[int, Addresses] = {}
        changes.wrap_on(backend, refresh, self._refresh)

    @abstractmethod
    def expect(self, batch: ForwardBatch, mode: Mode) -> list[Check]:
        """Compute what the buffers of this batch's graph should hold."""

    @abstractmethod
    def addresses(self, mode: Mode) -> Addresses:
        """Return where the current batch's buffers are."""

    def has_graphs(self) -> bool:
        return bool(self._captured)

    def _refresh(
        self, refresh: Callable[..., None], forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        mode = Mode.DECODE if self.is_draft else decode_mode(forward_batch)
        size = forward_batch.batch_size
        if mode is None or in_capture or not self._verifier.is_replay_due(self):
            refresh(forward_batch, in_capture=in_capture)
            if mode and in_capture:
                self._captured[size] = self.addresses(mode)
            return
        if not self.strict:
            refresh(forward_batch, in_capture=False)
        with self._verifier.reporting():
            checks: list[Check] = [partial(self._check_addresses, mode, size)]
            checks += self.expect(forward_batch, mode)
            self._verifier.expect(self, "draft" if self.is_draft else mode.value, checks)
        if self.strict:
            refresh(forward_batch, in_capture=False)

    def _check_addresses(self, mode: Mode, size: int) -> list[Comparison]:
        """The host has both sides, so nothing is left to compare on the device."""
        pairs = zip(self._captured[size], self.addresses(mode), strict=True)
        for index, (captured, current) in enumerate(pairs):
            moved = [name for name in captured if captured[name] != current.get(name)]
            if moved:
                raise VerificationError(
                    mode.value,
                    size,
                    index if self.is_draft else None,
                    moved[0],
                    0,
                    0,
                    captured[moved[0]],
                    current.get(moved[0], 0),
                    len(moved),
                    note="addresses: the buffer was rebound, and the graph still reads the old one",
                )
        return []

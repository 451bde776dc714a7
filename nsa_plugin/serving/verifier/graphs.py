"""Follow SGLang's captures and replays, so that each replay's checks run after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from nsa_plugin.kernels.common.launch import is_capturing
from nsa_plugin.serving.feature import refuse
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags, invariance
from nsa_plugin.serving.stock.seam import first_misfit, wraps
from nsa_plugin.settings import Settings
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.copies import Copier, Copy
from nsa_plugin.verify.replays import Check, ReplayVerifier

_RUNNERS = "sglang.srt.model_executor.runner_backend"
_GRAPH_BACKENDS = (
    f"{_RUNNERS}.full_cuda_graph_backend.FullCudaGraphBackend",
    f"{_RUNNERS}.breakable_cuda_graph_backend.BreakableCudaGraphBackend",
    f"{_RUNNERS}.tc_piecewise_cuda_graph_backend.TcPiecewiseCudaGraphBackend",
)
_CAPTURES = tuple(
    wraps(f"{owner}.capture_one", "shape_key, ...", "The verifier notes what a graph must keep.")
    for owner in _GRAPH_BACKENDS
)
_REPLAYS = tuple(
    wraps(f"{owner}.replay", "shape_key, ...", "An attention backend gets no call after a replay.")
    for owner in _GRAPH_BACKENDS
)
SEAMS = (*_CAPTURES, *_REPLAYS, *invariance.SEAMS)


def require_verifier() -> None:
    if obstacle := _obstacle():
        refuse("NSA_PLUGIN_VERIFY", "the verifier", obstacle)


def start_watcher(settings: Settings, is_selected: bool) -> GraphWatcher | None:
    """A server that went back to stock's backend may still have the variable, and must serve."""
    if not settings.verify_every:
        return None
    stops = is_selected if settings.stop_on_mismatch is None else settings.stop_on_mismatch
    if is_selected or stops:
        require_verifier()
    elif obstacle := _obstacle():
        warn_once(f"the verifier is off: {obstacle}")
        return None
    return GraphWatcher(
        ReplayVerifier(
            settings.verify_every,
            settings.dump_dir,
            stops,
            around_checks=invariance.torchs_own_operators,
        )
    )


def _obstacle() -> str | None:
    if flags.is_on("SGLANG_ENABLE_METADATA_GLUE_GRAPH"):
        return (
            "the graph of SGLANG_ENABLE_METADATA_GLUE_GRAPH replays the refresh without running "
            "the code that checks it"
        )
    return first_misfit(SEAMS)


class _Recorded(NamedTuple):
    kind: str
    check: Check
    turn: str | None


class GraphWatcher:
    """Follows captures and replays, and keeps the inputs of the kernels that run inside them."""

    def __init__(self, verifier: ReplayVerifier) -> None:
        self.verifier = verifier
        self._recording: list[_Recorded] | None = None
        self._recorded: dict[Hashable, list[_Recorded]] = {}
        self._turns: Counter[Hashable] = Counter()
        self._copies: Counter[Hashable] = Counter()
        """How often each owner has had its inputs copied in the graph that is in capture."""
        self._copier = Copier()
        for seam in _CAPTURES:
            changes.wrap(seam, self._capture)
        for seam in _REPLAYS:
            changes.wrap(seam, self._replay)

    @property
    def in_capture(self) -> bool:
        """Then a prefill graph's breaks run on memory that nothing has written yet."""
        return self._recording is not None

    def has_recordings(self) -> bool:
        return any(self._recorded.values())

    def record(
        self,
        owner: Hashable,
        kind: str,
        check: Callable[..., Sequence[Comparison]],
        *inputs: torch.Tensor,
        turn: str | None = None,
        hold: bool = False,
    ) -> None:
        """While a graph is captured, make it copy `inputs`, for `check(*copies)` after replays.

        Of the checks that name a `turn`, a graph keeps the first of each name, and a checked replay
        runs one. With `hold`, nothing is copied: the inputs stay allocated, so the rest of the
        graph cannot reuse their memory. It must not change them in place either.
        """
        if self._recording is None or not is_capturing(inputs[0]):
            return
        if turn is not None and any(each.turn == turn for each in self._recording):
            return
        if hold:
            after_replay = partial(check, *inputs)
        else:
            # Draft steps and the halves of an overlapped batch each pass an owner again.
            self._copies[owner] += 1
            copies = self._copier.copy((owner, self._copies[owner]), inputs)
            after_replay = partial(_on_copies, check, copies)
        self._recording.append(_Recorded(kind, after_replay, turn))

    def _capture(
        self, capture: Callable, graphs: object, key: Hashable, *args: object, **kwargs: object
    ) -> object:
        self._recording = self._recorded[id(graphs), key] = []
        self._copies.clear()
        try:
            return capture(graphs, key, *args, **kwargs)
        finally:
            self._recording = None

    def _replay(
        self, replay: Callable, graphs: object, key: Hashable, *args: object, **kwargs: object
    ) -> object:
        result = replay(graphs, key, *args, **kwargs)
        recorded = self._recorded.get((id(graphs), key))
        if recorded and self.verifier.is_replay_due(id(graphs)):
            checks = [each.check for each in recorded if not each.turn]
            if waiting := [each.check for each in recorded if each.turn]:
                checks.append(waiting[self._turns[id(graphs)] % len(waiting)])
                self._turns[id(graphs)] += 1
            self.verifier.expect(id(graphs), recorded[0].kind, checks)
        self.verifier.after_replay()
        return result


def _on_copies(
    check: Callable[..., Sequence[Comparison]], copies: list[Copy]
) -> Sequence[Comparison]:
    return check(*(copy.read() for copy in copies))

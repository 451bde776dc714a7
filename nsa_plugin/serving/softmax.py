"""Put our softmax under SGLang's sampler and its draft sampling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nsa_plugin.kernels.common.checks import FLOAT
from nsa_plugin.kernels.softmax import log_softmax, softmax
from nsa_plugin.serving.feature import Feature, Obstacle, refuse
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import wraps

_OURS: dict[Callable, Callable[[torch.Tensor], torch.Tensor]] = {
    torch.softmax: softmax,
    torch.nn.functional.softmax: softmax,
    torch.log_softmax: log_softmax,
    torch.nn.functional.log_softmax: log_softmax,
}


class FusedSoftmax(Feature):
    name, switch = "fused softmax", None
    seams = tuple(
        wraps(path, "...", "It calls torch's softmax inline, so nothing narrower can be replaced.")
        for path in (
            "sglang.srt.layers.sampler.Sampler.forward",
            "sglang.srt.speculative.eagle_worker_v2.renorm_draft_probs",
            "sglang.srt.speculative.eagle_worker_v2.sample_draft_proposal",
        )
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        """The target's serves the draft's sampling too."""
        return launch.settings.fused_softmax and not launch.is_draft

    @classmethod
    def stop_if_asked_for(cls, launch: Launch, obstacle: Obstacle) -> None:
        refuse("NSA_PLUGIN_FUSED_SOFTMAX", cls.name, obstacle.reason)

    def install(self) -> None:
        self._mode = _OurSoftmaxes()
        for sampler in self.seams:
            changes.wrap(sampler, self._sample)

    def status(self) -> dict[str, object]:
        return {"fused_softmax_calls": self._mode.calls}

    def _sample(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._mode:
            return sample(*args, **kwargs)


class _OurSoftmaxes(TorchFunctionMode):
    """While active, torch's softmaxes over the rows of a 2-D tensor run our kernel."""

    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OURS and len(args) == 1 and kwargs.get("dim") == -1 and not kwargs.get("dtype"):
            (logits,) = args
            if logits.ndim == 2 and logits.dtype in FLOAT and logits.stride(1) == 1:
                self.calls += 1
                return _OURS[func](logits)
        return func(*args, **kwargs)

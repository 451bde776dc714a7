"""Have SGLang and the plugin see a GPU that this machine does not have."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from sglang.srt import utils

from nsa_plugin.explain.cards import CARDS
from nsa_plugin.kernels.common import cuda


@contextlib.contextmanager
def assumed(name: str) -> Iterator[None]:
    """Import SGLang's layers first: if they saw the card, they would load its driver."""
    card = CARDS[name]
    major, minor = card.capability
    answers = {
        "is_cuda": True,
        "is_cuda_alike": True,
        "get_device": "cuda",
        "get_device_name": f"NVIDIA {name}",
        "get_device_memory_capacity": card.gigabytes * 1024,
        "get_device_capability": card.capability,
        "get_device_sm": 10 * major + minor,
        "is_sm80_supported": major == 8,
        "is_sm90_supported": major == 9,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100_supported": major == 10,
        "is_sm100_or_sm110_supported": major == 10,
        "is_blackwell_supported": major == 10,
        "is_sm120_supported": False,
        "is_flashinfer_available": True,
    }
    probes = {getattr(utils, n): _giving(each) for n, each in answers.items() if hasattr(utils, n)}
    with (
        mock.patch.object(torch.cuda, "get_device_capability", _giving(card.capability)),
        mock.patch.object(cuda, "INTERPRETED", False),
    ):
        _rebind(probes)
        cuda.is_hopper.cache_clear()
        try:
            yield
        finally:
            _rebind({stand_in: probe for probe, stand_in in probes.items()})
            cuda.is_hopper.cache_clear()


def _giving(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _rebind(replacements: Mapping[Any, Any]) -> None:
    """SGLang's modules import the probes by name, so each has a reference of its own."""
    by_identity = {id(old): new for old, new in replacements.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and module is not None:
            names = vars(module)
            names.update({n: by_identity[id(v)] for n, v in names.items() if id(v) in by_identity})

"""Which worker a report comes from, and what it runs."""

from __future__ import annotations

from importlib import metadata

import torch


def installed(*names: str) -> dict[str, str | None]:
    return {
        name: next((found.version for found in metadata.distributions(name=name)), None)
        for name in names
    }


def worker() -> dict[str, str]:
    """Data-parallel replicas each count their ranks from 0, so the device's index is given too."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return {
        "rank": str(torch.distributed.get_rank() if distributed else 0),
        "device": str(torch.cuda.current_device()) if torch.cuda.is_initialized() else "cpu",
    }


def describe() -> dict[str, str]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_initialized() else "none"
    versions = installed("nsa-plugin", "sglang", "torch", "triton")
    return worker() | {"GPU": gpu} | {name: found or "none" for name, found in versions.items()}

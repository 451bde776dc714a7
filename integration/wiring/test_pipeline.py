"""Only a pipeline's stages narrow their clusters."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from nsa_plugin.serving.dsa.adapter import DsaAdapter

from nsa_plugin.kernels.common import cuda
from nsa_plugin.serving import entry


@pytest.mark.parametrize(("flags", "held"), [("--tp-size 2", 0), ("--pp-size 2", 32)])
def test_room_is_left_before_a_backend_is_built(flags, held, resolve, monkeypatch):
    monkeypatch.setattr(cuda, "_held_sms", 0)
    monkeypatch.setattr("nsa_plugin.serving.runtime.runtime", Mock())
    runner = SimpleNamespace(server_args=resolve(f"--attention-backend nsa_plugin {flags}"))
    seen = []
    entry._create(DsaAdapter, lambda _: seen.append(cuda._held_sms), runner)
    assert seen == [held]

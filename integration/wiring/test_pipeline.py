"""Only a pipeline's stages narrow their clusters."""

from types import SimpleNamespace

import pytest

from nsa_plugin.kernels.common import cuda
from nsa_plugin.serving import entry, runtime
from nsa_plugin.serving.stock.flags import model_config


@pytest.mark.parametrize(("flags", "held"), [("--tp-size 2", 0), ("--pp-size 2", 32)])
def test_room_is_left_before_a_backend_is_built(flags, held, resolve, monkeypatch):
    def build():
        raise InterruptedError(f"{cuda._held_sms} SMs are held")

    monkeypatch.setattr(cuda, "_held_sms", 0)
    monkeypatch.setattr(runtime, "current", None)
    args = resolve(f"--attention-backend nsa_plugin {flags}")
    runner = SimpleNamespace(
        server_args=args, model_config=model_config(args), is_draft_worker=False
    )
    with pytest.raises(InterruptedError, match=f"^{held} SMs"):
        entry.serve(build, runner, "target")

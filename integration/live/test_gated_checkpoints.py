"""SGLang loads the tiny Hy4, Hy4-flash and GigaChat4. No GPU is needed."""

import json
import shlex

import pytest

from integration.live.gated_servers import CASES, Case
from integration.live.test_checkpoints import ON_THE_CPU
from tests.processes import python

pytestmark = [pytest.mark.slow, pytest.mark.sglang("1.0.1")]
WITH_DRAFTS = {
    "hy4": CASES["hy4"],
    "hy4-flash": Case("hy4-flash:4", "Hy4-flash", "DFLY"),
    "gigachat4": CASES["gigachat4"],
}


@pytest.mark.parametrize("kind", WITH_DRAFTS)
def test_sglang_reads_every_tensor_and_fills_every_parameter(kind, tiny_model, tmp_path):
    """Without a GPU, SGLang has no prefix cache for linear layers in pages of 64."""
    case = WITH_DRAFTS[kind]
    flags = f"{case._replace(ranks=1).our_flags()} --disable-radix-cache"
    arguments = ["--model-path", tiny_model(case.tiny), *shlex.split(flags)]
    command = ["-m", "integration.live.loading", tmp_path / "rendezvous", 0, *arguments]
    result = python(*command, **ON_THE_CPU)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["unread"] == [] and not any(found["unfilled"].values())

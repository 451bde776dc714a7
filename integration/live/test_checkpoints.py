"""SGLang's own classes load the tiny models that have the published formats. No GPU is needed."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration.live.tiny_lines import PUBLISHED, published_line
from tests.processes import python

pytestmark = [pytest.mark.slow, pytest.mark.sglang("1.0.1")]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_two_ranks_read_every_tensor_and_fill_every_parameter(kind, tiny_model, tmp_path):
    flags, env, tiny = published_line(kind)
    flags += "" if "--speculative" in flags else " --speculative-algorithm DSPARK"
    arguments = ["--model-path", tiny_model(tiny), *shlex.split(flags)]

    def load(rank):
        command = ["-m", "integration.live.loading", tmp_path / "rendezvous", rank, *arguments]
        result = python(*command, **env, **ON_THE_CPU)
        assert result.returncode == 0, result.stderr[-4000:]
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(load, range(2))
    for rank in (first, second):
        assert list(rank["unfilled"].values()) == [[], []], "of the target, and of its draft"
    unread = set(first["unread"]) & set(second["unread"])
    # DSPARK builds its confidence head only under options that these lines do not set.
    assert {name for name in unread if "confidence_head" not in name} == set()

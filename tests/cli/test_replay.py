from pathlib import Path

import pytest

from tests.processes import python


@pytest.mark.parametrize(("version", "entry"), [(1, "row 3, column 4"), (2, "row 3, column 2")])
def test_replay_reproduces_a_released_dump_without_a_gpu(version, entry):
    dump = Path(__file__).parents[1] / f"data/dump-v{version}.safetensors"
    result = python("-m", "nsa_plugin", "replay", dump, CUDA_VISIBLE_DEVICES="")
    recorded, *_, reproduced, verdict = result.stdout.splitlines()
    assert result.returncode == 1
    assert f"page_table[{entry}]" in reproduced
    assert recorded.removeprefix("Recorded:   ") == reproduced.removeprefix("Reproduced: ")
    assert "kernel is right" in verdict

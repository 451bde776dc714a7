from pathlib import Path

from tests.processes import python


def test_replay_reproduces_a_dump_without_a_gpu():
    dump = Path(__file__).parents[1] / "data/dump-v1.safetensors"
    result = python("-m", "nsa_plugin", "replay", dump, CUDA_VISIBLE_DEVICES="")
    recorded, reproduced, verdict = result.stdout.splitlines()
    assert result.returncode == 1
    assert "page_table[row 3, column 4]" in reproduced
    assert recorded.removeprefix("Recorded:   ") == reproduced.removeprefix("Reproduced: ")
    assert "kernel is right" in verdict

"""The tuning script on a CPU. Its launches are recorded, and a made-up GPU gives their times."""

import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks import tune
from nsa_plugin.kernels.attention import masked, sparse_mla
from nsa_plugin.kernels.common import cuda
from nsa_plugin.kernels.select import topk


@pytest.fixture
def small_gpu(monkeypatch):
    """It runs 16 blocks at once. A wave takes 64 µs, divided by the blocks that share a row."""
    launches = []

    def launch(grid, threads, arguments, shared_bytes=0, cluster=1):
        launches.append(math.ceil(math.prod(grid) / 16) * (64 / cluster + 1))

    def clock(calls, repeats):
        launches.clear()
        calls[0]()
        return sum(launches) or 32

    kernel = SimpleNamespace(launch=launch, widest_cluster=lambda *_: 16)
    sizes = {"CACHE_SLOTS": 128, "TOP_K": 8, "CHUNK": 16, "CONTEXT": 64, "MARGIN": 1}
    shapes = {"DECODE_ROWS": [1, 2, 4, 8, 16], "TOPK_ROWS": [4], "TOPK_LENGTHS": [32]}
    for name, value in {**sizes, **shapes, "DEVICE": torch.device("cpu"), "cold_us": clock}.items():
        monkeypatch.setattr(tune, name, value)
    monkeypatch.setattr(sparse_mla, "load", lambda *_: kernel)
    monkeypatch.setattr(topk, "load", lambda *_: kernel)
    monkeypatch.setattr(topk, "choose_plan", lambda *_: topk.Plan(1024, 2))
    monkeypatch.setattr(masked, "load", lambda *_: (kernel, kernel))
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(cuda, "tile_map", lambda *_: None)
    monkeypatch.setattr(cuda, "sms", lambda _: 132)


def test_the_split_tables_fill_one_wave(small_gpu, capsys):
    tune.print_splits()
    lines = capsys.readouterr().out.splitlines()
    names = ("_BF16_SPLITS", "_FP8_SPLITS[8]", "_FP8_SPLITS[16]")
    assert lines[::2] == [f"{name} = {{1: 16, 2: 8, 4: 4, 8: 2}}" for name in names]
    # It gives 4 rows 16 splits, which take 4 waves of 5 µs, where one wave of 17 would do.
    assert lines[1] == "# The table in use loses at most 17.6%, at 4 rows."


def test_noise_does_not_start_a_new_entry():
    times = {4: {1: 9, 2: 5}, 8: {1: 9.9, 2: 10}, 16: {1: 20, 2: 15}, 32: {1: 25, 2: 30}}
    assert tune.split_table(times) == {16: 2}


def test_the_fastest_topk_plan_stands_beside_the_one_in_use(small_gpu, capsys):
    tune.print_topk()
    expected = "4 32 Plan(threads=1024, blocks=4) 17 Plan(threads=1024, blocks=2) 33"
    assert capsys.readouterr().out.splitlines()[-1].split() == expected.split()


def test_a_cost_is_the_time_of_one_unit_of_work(small_gpu, capsys):
    tune.print_costs()
    costs = dict(line.split(" = ") for line in capsys.readouterr().out.splitlines())
    assert "('bf16', 16): 4500.0" in costs["GATHERED_ROW_NS"]  # 72 µs for 16 rows
    assert costs["ABSORBED_HEAD_NS"] == "{'V3.2': 125.0, 'GLM': 250.0}"  # 32 µs for 256 and 128
    assert "'V3.2': 0.0425" in costs["MULTIPLY_ADD_NS"]  # 195 µs for 896 pairs of 16 x 320
    assert "'V3.2': 0.0323" in costs["EXPANDED_BYTE_NS"]  # 32 µs for 64 tokens of 15,488 bytes


@pytest.mark.parametrize(
    ("argv", "message"), [(["spits"], "there is no table spits"), ([], "needs a Hopper GPU")]
)
def test_a_run_that_cannot_work_says_why(argv, message, monkeypatch, capsys):
    monkeypatch.setattr(tune, "is_hopper", lambda _: False)
    with pytest.raises(SystemExit, match="2"):
        tune.main(argv)
    assert message in capsys.readouterr().err

"""Run `each_rank.py` in two processes, which meet over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

RANKS = 2


def test_the_tests_of_each_rank_pass(tmp_path):
    tests = Path(__file__).with_name("each_rank.py")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": str(RANKS), "RENDEZVOUS": str(tmp_path / "rendezvous")}
    logs, processes = [tmp_path / f"rank{rank}.log" for rank in range(RANKS)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", tests]
            command += ["--basetemp", tmp_path / str(rank)]
            with log.open("w") as output:
                own = env | {"RANK": str(rank)}
                processes.append(subprocess.Popen(command, env=own, stdout=output, stderr=output))
        results = [process.wait(timeout=1200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert results == [0] * RANKS, "\n".join(log.read_text()[-6000:] for log in logs)

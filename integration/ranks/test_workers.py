"""A finding on one rank reaches the status of another, between real processes on loopback."""

import json
import os
import subprocess
import sys

import torch.distributed as dist


def one_rank(rank, rendezvous):
    from nsa_plugin.serving.status import Summary
    from nsa_plugin.serving.workers import Workers
    from nsa_plugin.settings import Settings
    from nsa_plugin.verify.replays import ReplayVerifier

    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    summary = Summary(Settings.from_env(), True, True, [], "on")
    verifier, seen = ReplayVerifier(1, None, stop_on_mismatch=False), []
    workers = Workers(summary, verifier) if rank == 0 else None
    for step in (tuple, lambda: Workers(summary, verifier), lambda: verifier.check_call("", None)):
        if rank == 1:
            step()
        dist.barrier()
        seen.append(workers and workers.status())
        dist.barrier()
    print(json.dumps(seen))


def test_the_first_rank_reports_the_second_as_silent_then_well_then_with_a_finding(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, __file__, rank, tmp_path / "rendezvous"] for rank in "01"]
    processes = [subprocess.Popen(each, env=env, stdout=subprocess.PIPE) for each in commands]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    seen = json.loads(outputs[0].splitlines()[-1])
    assert [each["silent_ranks"] for each in seen] == [[1], [], []]
    counts = [[worker["broken_checks"] for worker in each["workers"]] for each in seen]
    assert counts == [[0], [0, 0], [0, 1]]
    assert [worker["pid"] for worker in seen[-1]["workers"]] == [each.pid for each in processes]


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])

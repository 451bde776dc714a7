from tests.processes import python


def test_the_demo_without_a_gpu_says_so_and_verifies_every_replay():
    result = python("-m", "nsa_plugin", "demo", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "No GPU" in result.stdout
    assert "Verified 18 of 18 replays" in result.stdout

"""Deterministic inference outside attention: what the flag sets and refuses, and our ops' hooks."""

import os

import pytest
import torch

from integration.live.reproducible import DETERMINISTIC, EARLIER_VARIABLES
from nsa_plugin.check.arena import expect_close
from nsa_plugin.local_server.server import eagle
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.reference import invariant as reference
from nsa_plugin.serving.invariant import expert_tiles, launch, products, rows
from nsa_plugin.serving.invariant.features import INVARIANT_OPS
from nsa_plugin.serving.stock import changes, flags, invariance
from nsa_plugin.serving.stock.seam import first_misfit

OURS = f"--attention-backend nsa_plugin {DETERMINISTIC}"
CHANNELS = ("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS")
TWO_HOSTS = "--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:1"
BF16_ERROR = 2**-8


@pytest.fixture
def settled(resolve, monkeypatch):
    """Return a function that gives the resolved flags, where the operator set no variable."""
    for name in (*EARLIER_VARIABLES, *CHANNELS, "NCCL_HOSTID"):
        os.environ.pop(name, None)
    monkeypatch.setattr(launch, "is_hopper", lambda device: False)
    return lambda more="", arch="glm-5.3": flags.resolved(resolve(f"{OURS} {more}", CONFIGS[arch]))


def test_the_flag_alone_sets_what_one_host_needs(settled):
    resolved = settled("--tp-size 2")
    assert (resolved.moe_runner_backend, resolved.fp8_gemm_runner_backend) == ("auto", "auto")
    assert os.environ["SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM"] == "0"
    assert not flags.is_on("SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS")
    assert os.environ.get("NCCL_MAX_NCHANNELS") != "1"


def test_nccl_has_one_channel_between_hosts(settled):
    settled(TWO_HOSTS)
    assert [os.environ[name] for name in CHANNELS] == ["1", "1"]


def test_the_line_of_earlier_releases_is_accepted(settled):
    os.environ.update(EARLIER_VARIABLES)
    assert settled(TWO_HOSTS).enable_deterministic_inference
    assert os.environ["NCCL_MAX_NCHANNELS"] == "1"


@pytest.mark.sglang("0.5.23")
def test_fp4_experts_get_the_runner_whose_kernel_is_ours(settled):
    os.environ["SGLANG_DSV4_FP4_EXPERTS"] = "1"
    resolved = settled(eagle(2), "v4-flash")
    assert resolved.moe_runner_backend == resolved.speculative_moe_runner_backend == "marlin"
    with pytest.raises(ValueError, match=r"cannot honour .*flashinfer_mxfp4 .*use marlin"):
        settled("--moe-runner-backend flashinfer_mxfp4", "v4-flash")


@pytest.mark.sglang("1.0.1")
def test_v41_gets_whole_prefills_and_our_fp8_products(settled):
    resolved = settled(arch="v4.1-flash")
    assert not flags.is_on("SGLANG_OPT_HOPPER_BLOCK_FP8_BF16")
    assert resolved.enable_decoder_swa_bounded_replay is False
    assert (resolved.moe_runner_backend, resolved.fp8_gemm_runner_backend) == ("marlin", "triton")
    with pytest.raises(ValueError, match=r"cannot honour .*decoder-swa-bounded-replay"):
        settled("--enable-decoder-swa-bounded-replay", "v4.1")


@pytest.mark.parametrize(
    ("more", "variable", "cause"),
    [
        ("--tp-size 2 --moe-a2a-backend deepep", None, "--moe-a2a-backend deepep"),
        ("--moe-runner-backend deep_gemm", None, "--moe-runner-backend deep_gemm"),
        ("--fp8-gemm-backend cutlass", None, "--fp8-gemm-backend cutlass"),
        ("--enable-fused-moe-sum-all-reduce", None, "--enable-fused-moe-sum-all-reduce"),
        ("--tp-size 2 --ep-size 2 --enable-eplb", None, "--enable-eplb"),
        ("", "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM=1", "MM_DEEPGEMM=0"),
        (TWO_HOSTS, "SGLANG_DETERMINISTIC_NCCL_NCHANNELS=4", "NCCL_NCHANNELS=1"),
    ],
)
def test_what_is_not_known_to_give_the_same_bits_is_refused(more, variable, cause, settled):
    os.environ.update([variable.split("=")] if variable else [])
    with pytest.raises(ValueError, match=f"cannot honour .*{cause}"):
        settled(more)


def test_fp8_with_one_scale_for_a_batch_is_refused(settled):
    with pytest.raises(ValueError, match=r"cannot honour .*FP8 without scales for square blocks"):
        settled("--quantization fp8", "glm")


def test_compiled_prefill_graphs_are_refused(settled, monkeypatch):
    """Newer releases no longer have a flag for them."""
    resolved = settled()
    resolved.cuda_graph_config.prefill.backend = "tc_piecewise"
    monkeypatch.setattr(launch, "is_hopper", lambda device: True)
    with pytest.raises(ValueError, match=r"cannot honour .*tc_piecewise"):
        launch._refuse_flags(resolved)


def test_every_op_fits_this_release():
    seams = [seam for kind in INVARIANT_OPS for seam in kind.seams] + list(launch.SEAMS)
    assert first_misfit(seam for seam in seams if not seam.is_too_new()) is None


def test_an_op_whose_seam_has_moved_is_left_to_stock_by_name(start_fast):
    with changes.replaced(products._BMM, lambda left, right: None):
        served = start_fast(enable_deterministic_inference=True)
    from nsa_plugin.serving import runtime

    reports = {report.feature: report for report in runtime.current.reports()}
    assert "bmm_batch_invariant takes (left, right)" in reports["invariant products"].reason
    assert (
        served and reports["deterministic inference"].active and reports["invariant norms"].active
    )


def test_stocks_products_become_ours(start_fast, arena, monkeypatch):
    """On a CPU torch never calls them, so this does, as torch and the layers would."""
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as ops

    start_fast(enable_deterministic_inference=True)
    for kernel in ("matmul_kernel_persistent", "bmm_kernel_persistent"):
        monkeypatch.setattr(ops, kernel, None)
    x, weights = (arena.normal(2, n, 64).bfloat16().to(arena.device) for n in (3, 24))
    expected = reference.matmul(x, weights.mT)
    expect_close("mm", ops.mm_batch_invariant(x[0], weights[0].T), expected[0], BF16_ERROR)
    expect_close(
        "router", ops._mm_dtype_compat(x[0], weights[0].T, torch.float32), expected[0], 1e-5
    )
    columns_first = x.mT.contiguous().mT
    expect_close("bmm", ops.bmm_batch_invariant(columns_first, weights.mT), expected, BF16_ERROR)
    for out in (x.new_empty(3, 2, 24).transpose(0, 1), x.new_empty(2, 24, 3).mT):
        assert ops.bmm_batch_invariant(x, weights.mT, out=out) is out
        expect_close("bmm into a view", out, expected, BF16_ERROR)


def test_a_check_can_have_the_invariant_operators_back(monkeypatch):
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as ops

    monkeypatch.setattr(ops, "get_dispatch_device_backend", lambda: "CUDA")
    is_on = ops.is_batch_invariant_mode_enabled
    with invariance.invariant_operators():
        with invariance.torchs_own_operators():
            assert (is_on(), invariance.invariant_operators()(is_on)()) == (False, True)
            assert not is_on()
        assert is_on()
    assert not is_on()


def test_a_norms_bits_do_not_depend_on_where_its_rows_lie(arena):
    wide, weight = (
        arena.normal(2, 3, 67).bfloat16().to(arena.device),
        torch.ones(64).to(arena.device),
    )
    x = wide[..., 3:]
    out = rows._norm(None, x, weight, 0.01)
    assert torch.equal(out, rows._norm(None, x.contiguous(), weight, 0.01))
    expected, _ = reference.rms_norm(x.flatten(0, 1), weight, 0.01)
    expect_close("the norm", out.flatten(0, 1), expected, BF16_ERROR)


def test_the_experts_tiles_follow_the_batch_in_all_but_their_depth(monkeypatch):
    monkeypatch.setattr(expert_tiles, "_checked", {expert_tiles.FP8})

    def choose(count, dtype="fp8_w8a8", block=(128, 128)):
        shapes, options = ((257, 512, 7168), (257, 7168, 256)), {"return_down_config": True}
        stock = lambda *_, **__: "stock's"  # noqa: E731
        return expert_tiles._choose(stock, *shapes, 9, dtype, count, block_shape=block, **options)

    configs = [(up, down) for up, (down, _) in map(choose, (1, 128, 8192))]
    assert {each["BLOCK_SIZE_K"] for both in configs for each in both} == {128}
    assert [up["BLOCK_SIZE_M"] for up, _ in configs] == [16, 16, 64]
    assert choose(1, block=(32, 32)) == choose(1, None, None) == "stock's"

"""SGLang's own DSA attention test kit, imported from its wheel, on our backend."""

import unittest
from dataclasses import replace
from importlib import import_module

import pytest
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention as kit

from integration.wiring.served import is_ours
from nsa_plugin.kernels.metadata.build import PreparedBuild
from nsa_plugin.serving import register, runtime
from nsa_plugin.serving.flags import SELECTED

pytestmark = pytest.mark.gpu
CASES = kit.make_dsa_sparse_cases("dsa")
DECODES = [case for case in CASES if case.forward_mode.is_decode()]


def runner(name):
    """These modules import only where there is a GPU."""
    return import_module(f"sglang.test.kits.attention_unittest.runner_modes.{name}")


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture
def testcase(monkeypatch):
    """The kit's runner bypasses the flags, so select the plugin here, and see that it served."""
    register()
    create, build, backends = ATTENTION_BACKENDS["dsa"], PreparedBuild.__call__, []
    case = unittest.TestCase()
    case.builds = []

    def selected(runner):
        SELECTED.put(runner.server_args, True)
        runner.is_draft_worker = False  # which the kit of SGLang 0.5.17 leaves out
        backends.append(create(runner))
        runtime.current.models.clear()  # the kit may go on to make this runner a draft's
        return backends[-1]

    monkeypatch.setattr(runtime, "current", None)
    monkeypatch.setenv("NSA_PLUGIN_FAST", "0")  # the kit has no model, and chooses the kernels
    monkeypatch.setitem(ATTENTION_BACKENDS, "dsa", selected)
    monkeypatch.setattr(PreparedBuild, "__call__", lambda *args: case.builds.append(build(*args)))
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")
    yield case
    assert backends and all(map(is_ours, backends))


@by_name(CASES)
@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_attention(case, fp8, testcase):
    kit.run_dsa_sparse_attention_case(testcase, case, fp8_kv_cache=fp8)


@by_name(CASES)
def test_sparse_attention_by_fa3(case, testcase):
    kit.run_dsa_sparse_attention_case(
        testcase, case, dsa_prefill_backend="fa3", dsa_decode_backend="fa3"
    )


@by_name(kit.make_dsa_dense_fallback_cases("dsa"))
def test_dense_prefill_of_short_prompts(case, testcase, monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "2048")
    kit.run_dsa_attention_case(testcase, case, head_dim=256)  # GLM's


@pytest.mark.parametrize("mode", [ForwardMode.TARGET_VERIFY, ForwardMode.DRAFT_EXTEND_V2])
def test_speculative_modes(mode, testcase):
    case = replace(DECODES[0], forward_mode=mode, prefix_lens=(128, 200), extend_lens=(3, 3))
    kit.run_dsa_sparse_speculative_forward_mode_case(testcase, case)


@by_name(DECODES[:3])
@pytest.mark.parametrize(
    ("kernel", "fp8"), [("flashmla_kv", True), ("flashmla_sparse", False), ("fa3", False)]
)
def test_graph_decode(case, kernel, fp8, testcase):
    runner("cuda_graph_decode_runner").run_dsa_sparse_cuda_graph_decode_case(
        testcase, case, dsa_decode_backend=kernel, fp8_kv_cache=fp8
    )
    assert testcase.builds


@pytest.mark.parametrize("steps", [2, 3, 4, 5])
def test_the_real_eagle_draft_graph_runner(steps, testcase):
    # Below 128 tokens the kit's made-up selection includes slot 0, which graph capture writes.
    case = replace(DECODES[0], prefix_lens=(128, 192))
    runner("speculative_draft_runner").run_dsa_eagle_draft_cuda_graph_runner_case(
        testcase, case, speculative_num_steps=steps, speculative_num_draft_tokens=steps + 1
    )
    assert testcase.builds

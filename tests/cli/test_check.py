import json

import pytest
import torch

from nsa_plugin import VerificationError
from nsa_plugin.check.arena import CheckFailure
from nsa_plugin.cli import main
from nsa_plugin.kernels.registry import OPS
from tests.cli.wrong_kernels import WRONG


def check(capsys, *arguments):
    code = main(["check", "--json", *arguments])
    return code, json.loads(capsys.readouterr().out)


def test_check_reports_the_machine_and_its_results(capsys):
    code, report = check(capsys, "--op", "gather_kv_slots")
    assert (code, report["passed"]) == (0, True)
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["results"] == [
        {"op": "gather_kv_slots", "kernel": "nsa_plugin", "cases": 5, "failures": []}
    ]
    assert main(["check", "--op", "gather_kv_slots"]) == 0
    output = capsys.readouterr()
    assert "gather_kv_slots (nsa_plugin) ...." in output.err
    assert "5/5" in output.out


def test_the_cases_infinities_cause_no_warnings(capsys, recwarn):
    assert check(capsys, "--op", "softmax")[0] == 0
    assert not [each for each in recwarn if each.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("op", "kernel", "complaint"), WRONG, ids=[f"{op} {kernel.__name__}" for op, kernel, _ in WRONG]
)
def test_a_subtly_wrong_kernel_is_rejected(op, kernel, complaint, device):
    errors = []
    for case in OPS[op].cases():
        try:
            case.run(kernel, device)
        except (CheckFailure, VerificationError, AttributeError) as error:
            errors.append(str(error))
            if complaint in errors[-1]:
                return
    pytest.fail(f"no complaint of {complaint!r} among {errors}")


def test_every_op_that_can_run_here_has_a_wrong_kernel(device):
    runnable = {op.name for op in OPS.values() if device.type == "cuda" or not op.needs_flashinfer}
    assert {op for op, _, _ in WRONG} == runnable


@pytest.mark.parametrize(
    "candidate",
    [
        "build_metadata=nsa_plugin.reference.metadata:build_metadata",
        "copy_metadata=nsa_plugin.reference.metadata:copy_metadata",
        "gather_kv_pages=nsa_plugin.reference.select:gather_kv_pages",
        "gather_kv_slots=nsa_plugin.reference.select:gather_kv_slots",
        "select_topk=nsa_plugin.reference.select:select_topk",
        "fp4_index_scores=tests.cli.wrong_kernels:torch_fp4_scores",
        "select_blocks=nsa_plugin.reference.block_selection:select_blocks",
        "select_pooled_blocks=nsa_plugin.reference.block_selection:select_pooled_blocks",
        "sparse_mla_attention=nsa_plugin.reference.attention:sparse_mla_attention",
        "masked_attention=nsa_plugin.reference.attention:masked_attention",
        "store_fp8_kv=nsa_plugin.reference.attention:store_fp8_kv",
        "softmax=tests.cli.wrong_kernels:torch_softmax",
        "softmax=tests.cli.wrong_kernels:four_lane_softmax",
        "log_softmax=tests.cli.wrong_kernels:torch_log_softmax",
    ],
)
def test_a_right_candidate_passes(candidate, capsys):
    code, report = check(capsys, "--candidate", candidate)
    assert (code, report["verdict"], report["results"][0]["failures"]) == (0, "PASSED", [])


@pytest.mark.parametrize("function", ["does_not_subtract_the_maximum", "exits"])
def test_a_wrong_candidate_fails_and_a_named_op_runs_too(function, capsys):
    candidate = f"tests.cli.wrong_kernels:{function}"
    code, report = check(capsys, "--op", "gather_kv_slots", "--candidate", f"softmax={candidate}")
    outcomes = {result["kernel"]: bool(result["failures"]) for result in report["results"]}
    assert (code, report["passed"], outcomes) == (1, False, {"nsa_plugin": False, candidate: True})


def test_an_op_that_cannot_run_is_no_pass(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, report = check(capsys, "--op", "SparsePagedDecode")
    assert (code, report["verdict"]) == (1, "FAILED")
    monkeypatch.setattr("nsa_plugin.cli.check.OPS", {"SparsePagedDecode": OPS["SparsePagedDecode"]})
    main(["check"])
    assert capsys.readouterr().out.endswith("INCOMPLETE\n")


@pytest.mark.parametrize(
    ("gpu", "sglang", "arguments", "unchecked"),
    [
        ("H100", "1.0.1", "", None),
        ("H100", None, "--op select_topk", None),
        ("H100", None, "", "this Python has no SGLang"),
        ("A100", "1.0.1", "--op select_topk", "select_topk's CUDA kernel needs a Hopper GPU"),
        (None, "1.0.1", "--op softmax", "any kernel on a GPU"),
    ],
)
def test_a_pass_means_that_nothing_was_left_out(
    gpu, sglang, arguments, unchecked, capsys, monkeypatch
):
    """The machine is made up, and every case is taken to be right."""
    machine = {"versions": {"sglang": sglang, "flashinfer-python": None}, "gpu": gpu}
    machine |= {"device": "cpu", "sglang_sees_plugin": sglang and True}
    machine |= {"problems": [], "not_run": [], "ops_not_run": []}
    for name, value in {
        "_describe_machine": lambda: machine,
        "is_hopper": lambda _: gpu == "H100",
        "_judge": lambda *_: {"failures": []},
        "OPS": {name: OPS[name] for name in ("select_topk", "softmax")},
    }.items():
        monkeypatch.setattr(f"nsa_plugin.cli.check.{name}", value)
    code, report = check(capsys, *arguments.split())
    assert (code, report["verdict"]) == (0, "INCOMPLETE" if unchecked else "PASSED")
    assert [unchecked in text for text in report["not_run"]] == ([True] if unchecked else [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op sofmax", "there is no op 'sofmax'"),
        ("--candidate softmax", "OP=module:function"),
        ("--candidate softmax=nowhere:f", "cannot load nowhere:f"),
        ("--candidate softmax=os:sep", "not callable"),
    ],
)
def test_check_refuses_bad_arguments(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err

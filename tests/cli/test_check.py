import json
from dataclasses import replace

import pytest
import torch

from nsa_plugin import compress_attention
from nsa_plugin.cli import main
from nsa_plugin.testing.arena import CheckFailure
from nsa_plugin.testing.cases.compress import CASES


def check(capsys, *arguments):
    code = main(["check", "--json", *arguments])
    return code, json.loads(capsys.readouterr().out)


def test_check_reports_the_machine_and_its_results(capsys):
    code, report = check(capsys, "--op", "gather_kv_slots")
    assert (code, report["passed"]) == (0, True)
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["results"] == [
        {"op": "gather_kv_slots", "kernel": "nsa_plugin", "cases": 4, "failures": []}
    ]
    assert main(["check", "--op", "gather_kv_slots"]) == 0
    output = capsys.readouterr()
    assert "gather_kv_slots (nsa_plugin) ...." in output.err
    assert "4/4" in output.out


@pytest.mark.parametrize(
    ("op", "function", "complaint"),
    [
        ("gather_kv_slots", "right_slots", None),
        ("softmax", "right_softmax", None),
        ("build_metadata", "forgets_the_leading_zero", "cu_seqlens_k[row 0"),
        ("build_metadata", "forgets_the_third_backend", "draft step 2"),
        ("gather_kv_slots", "writes_one_past_the_end", "a guard word after out"),
        ("gather_kv_slots", "clobbers_its_input", "the input token_indices was changed"),
        ("gather_kv_pages", "counts_the_last_page_as_full", "lens["),
        ("softmax", "drops_the_smallest_probabilities", "actual 0.0"),
        ("softmax", "does_not_subtract_the_maximum", "actual nan"),
    ],
)
def test_check_judges_a_candidate(op, function, complaint, capsys):
    code, report = check(capsys, "--candidate", f"{op}=tests.cli.wrong_kernels:{function}")
    errors = [failure["error"] for failure in report["results"][0]["failures"]]
    assert (code, report["passed"]) == ((1, False) if complaint else (0, True))
    assert not complaint or any(complaint in error for error in errors), errors


def test_check_rejects_a_compressor_that_writes_the_ring_before_it_reads(device):
    def writes_first(kv_score, state, plan, *weights, out):
        compress_attention(kv_score, state, replace(plan, compress=plan.compress[:0]), *weights)
        compress_attention(kv_score, state, plan, *weights, out=out)

    case = next(case for case in CASES if case.name == "ratio 4, indexer head, chunks")
    with pytest.raises(CheckFailure, match="rows"):
        case.run(writes_first, device)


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

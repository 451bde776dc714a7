"""`nsa-plugin check`: describe this machine, and run the conformance cases on it."""

from __future__ import annotations

import contextlib
import json as json_format
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from nsa_plugin.kernels.common.cuda import is_hopper  # and so before SGLang imports Triton
from nsa_plugin.kernels.registry import OPS
from nsa_plugin.verify.origin import installed


class Subject(NamedTuple):
    op: str
    owner: str
    """Whose kernel it is."""
    kernel: Callable


def run(json: bool, op: Sequence[str], candidate: Sequence[str]) -> int:
    for name in op:
        _require_op(name)
    # Libraries print while they load and compile. Only the report belongs on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        subjects = [_load_candidate(text) for text in candidate]
        report = _describe_machine()
        if op or not subjects:
            subjects = _own_subjects(op, report) + subjects
        report["results"] = [_judge(subject, report["device"]) for subject in subjects]
    report["passed"] = not report["problems"] and not any(r["failures"] for r in report["results"])
    report["verdict"] = _verdict(report)
    print(json_format.dumps(report, indent=2) if json else _table(report))
    return 0 if report["passed"] else 1


def _verdict(report: dict[str, Any]) -> str:
    if not report["passed"]:
        return "FAILED"
    return "INCOMPLETE" if report["not_run"] else "PASSED"


def _require_op(name: str) -> None:
    if name not in OPS:
        raise ValueError(f"there is no op {name!r}; choose from {', '.join(OPS)}")


def _load_candidate(text: str) -> Subject:
    op, _, target = text.partition("=")
    if ":" not in target:
        raise ValueError(f"--candidate takes OP=module:function, got {text!r}")
    _require_op(op)
    sys.path.append(os.getcwd())
    try:
        kernel = pkgutil.resolve_name(target)
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot load {target}: {type(error).__name__}: {error}") from error
    if not callable(kernel):
        raise ValueError(f"{target} is not callable")
    return Subject(op, target, kernel)


def _describe_machine() -> dict[str, Any]:
    packages = installed("nsa-plugin", "torch", "triton", "sglang", "flashinfer-python")
    versions = {"python": platform.python_version(), **packages}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    report: dict[str, Any] = {"versions": versions, "gpu": gpu, "device": "cuda" if gpu else "cpu"}
    report |= {"sglang_sees_plugin": None, "problems": [], "not_run": [], "ops_not_run": []}
    if versions["sglang"]:
        try:
            from nsa_plugin.serving import fit

            fit.require_visible()
        except Exception as error:
            report["problems"].append(f"SGLang cannot use the plugin: {error}")
        report["sglang_sees_plugin"] = not report["problems"]
        if report["sglang_sees_plugin"]:
            report["problems"] += fit.misfits()
    return report


def _own_subjects(names: Sequence[str], report: dict[str, Any]) -> list[Subject]:
    """With no `names`, take every op. One that was named and cannot run is a problem."""
    has_flashinfer = report["gpu"] and report["versions"]["flashinfer-python"]
    if not names and not report["versions"]["sglang"]:
        report["not_run"].append(
            "whether a server can use the plugin, since this Python has no SGLang"
        )
    if not report["gpu"]:
        report["not_run"].append("any kernel on a GPU, since none is visible")
    ops = []
    for name in dict.fromkeys(names or OPS):
        if OPS[name].needs_flashinfer and not has_flashinfer:
            report["not_run"].append(f"{name} needs a GPU and FlashInfer")
            report["ops_not_run"].append(name)
            if names:
                report["problems"].append(f"{name} was asked for, but cannot run here")
        else:
            ops.append(OPS[name])
    subjects = [Subject(op.name, "nsa_plugin", op.kernel()) for op in ops]
    for op in ops:
        if op.has_hopper_kernels() and not is_hopper(torch.device(report["device"])):
            report["not_run"].append(
                f"{op.name}'s CUDA kernel needs a Hopper GPU: its Triton twin ran"
            )
    if report["gpu"] and report["sglang_sees_plugin"]:
        subjects += [Subject(op.name, "stock", op.stock_kernel()) for op in ops if op.stock]
    elif any(op.stock for op in ops):
        report["not_run"].append("stock's kernels need a GPU and SGLang")
    return subjects


def _judge(subject: Subject, device: str) -> dict[str, Any]:
    op, owner, kernel = subject
    cases = [case for case in OPS[op].cases() if case.stock or owner != "stock"]
    failures = []
    print(f"{op} ({owner}) ", end="", flush=True)
    for case in cases:
        try:
            with warnings.catch_warnings():
                # Triton's interpreter computes with NumPy, which warns of the cases' inf and NaN.
                warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
                case.run(kernel, device)
            print(".", end="", flush=True)
        except (Exception, SystemExit) as error:
            failures.append({"case": case.name, "error": f"{type(error).__name__}: {error}"})
            print("F", end="", flush=True)
    print()
    return {"op": op, "kernel": owner, "cases": len(cases), "failures": failures}


def _table(report: dict[str, Any]) -> str:
    seen = {True: "yes", False: "NO", None: "SGLang is not installed"}
    facts = {name: found or "not installed" for name, found in report["versions"].items()}
    facts["GPU"] = report["gpu"] or "none: the kernels ran in Triton's interpreter"
    facts["SGLang sees the plugin"] = seen[report["sglang_sees_plugin"]]
    rows, failures = [], []
    for result in report["results"]:
        op, kernel, cases = result["op"], result["kernel"], result["cases"]
        rows.append((op, kernel, f"{cases - len(result['failures'])}/{cases}"))
        failures += [
            f"FAILED {op} ({kernel}), {f['case']}: {f['error']}" for f in result["failures"]
        ]
    lines = [tabulate(facts.items(), tablefmt="plain", disable_numparse=True), ""]
    lines += [tabulate(rows, ["op", "kernel", "passed"], tablefmt="plain"), *failures]
    lines += ["", *(f"Not run: {text}" for text in report["not_run"]), *report["problems"]]
    return "\n".join([*lines, report["verdict"]])

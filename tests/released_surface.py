"""Describe what programs can rely on.

With a release's checkout on PYTHONPATH, this prints that release's data/surface-RELEASE.json.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import os
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nsa_plugin
from nsa_plugin.cli import _parser, main
from nsa_plugin.settings import Settings

REFERENCES = ("attention", "compress", "gather", "indexer", "metadata", "select")
MODULES = ("metadata", *(f"reference.{name}" for name in REFERENCES))
SINGLES = (
    "nsa_plugin.serving:register",
    "nsa_plugin.kernels.compress:compress_into_cache",
    "nsa_plugin.kernels.select.indexer:index_queries",
    "nsa_plugin.kernels.select.indexer:store_index_keys",
)
COMMANDS = ("demo", "bench", "tiny-model", "check", "replay")
ASSIGNMENTS = (
    "NSA_PLUGIN_VERIFY=",
    "NSA_PLUGIN_VERIFY=on",
    "NSA_PLUGIN_VERIFY=7",
    "NSA_PLUGIN_SHARE_STEPS=off",
    "NSA_PLUGIN_FUSED_SOFTMAX=1",
    "NSA_PLUGIN_DUMP_DIR=dumps",
    "NSA_PLUGIN_FAST=0",
    "NSA_PLUGIN_FAST=1",
    "NSA_PLUGIN_FAST=prefill",
    "NSA_PLUGIN_FAST=decode,indexer",
    "NSA_PLUGIN_ON_MISMATCH=stop",
    "NSA_PLUGIN_ON_MISMATCH=warn",
)
REPORTS = (
    "check --json --op gather_kv_slots",
    "bench v32 --json --first-token 300 --rounds 2x1K --runs 1 --kernels --columns stock fast",
)


def parameters(function):
    """Return each parameter as it would be written, without its annotation."""
    return [
        f"{parameter.kind.name} {parameter.replace(annotation=parameter.empty)}"
        for parameter in inspect.signature(function).parameters.values()
    ]


def describe(path):
    value = pkgutil.resolve_name(path)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return parameters(value)
    return "present" if callable(value) or isinstance(value, property) else repr(value)


def flags(command):
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    actions = commands.choices[command]._actions
    return [
        f"{name} {choice}".strip()
        for action in actions
        for name in action.option_strings or [action.dest]
        for choice in action.choices or [""]
    ]


def public_paths():
    paths = [f"nsa_plugin:{name}" for name in nsa_plugin.__all__]
    for name in MODULES:
        module = import_module(f"nsa_plugin.{name}")
        for member, value in vars(module).items():
            is_own = getattr(value, "__module__", module.__name__) == module.__name__
            if is_own and not member.startswith("_") and not inspect.ismodule(value):
                paths.append(f"{module.__name__}:{member}")
    for path in list(paths):
        if inspect.isclass(value := pkgutil.resolve_name(path)):
            names = [n for n in vars(value) if n in ("__init__", "__call__") or n[0] != "_"]
            paths += [f"{path}.{name}" for name in names]
    return [*paths, *SINGLES]


def settings(assignment):
    """Return the settings, as JSON's types, when this is the only variable."""
    with (
        mock.patch.dict(os.environ, [assignment.split("=")], clear=True),
        mock.patch.object(tempfile, "tempdir", "TMPDIR"),
    ):
        values = dataclasses.asdict(Settings.from_env())
    return values | {"dump_dir": str(values["dump_dir"]), "fast": sorted(values["fast"])}


@contextlib.contextmanager
def pretend_h100_and_sglang():
    """Let `bench` run against the stand-in for SGLang that its own checkout has."""
    stand_in = Path(nsa_plugin.__file__).parents[1] / "tests/cli/fake_sglang.py"
    card = SimpleNamespace(name="H100", total_memory=79 * 2**30)
    events = [{"name": "kernel", "dur": 1.5, "args": {"correlation": n}} for n in range(2)]
    replacements = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.get_device_properties": lambda _: card,
        "nsa_plugin.cli.bench.importlib": mock.Mock(),
        "nsa_plugin.cli.bench.signal": mock.Mock(),
        "nsa_plugin.cli.bench.version": lambda _: "0.5.17",
        "nsa_plugin.bench.measure.LAUNCHER": (str(stand_in),),
        "nsa_plugin.bench.trace.record": lambda *_: events,
    }
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, FAKE_RECORD=f"{scratch}/record"))
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        yield


def keys(value, path=""):
    """Return the path to every key of a JSON value. `[]` stands for any item of a list."""
    if isinstance(value, list):
        return set().union(*(keys(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        return set().union(*({f"{path}/{k}"} | keys(v, f"{path}/{k}") for k, v in value.items()))
    return set()


def report_keys(command):
    machine = pretend_h100_and_sglang() if command.startswith("bench") else contextlib.nullcontext()
    with machine, contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(command.split()) == 0
    return sorted(keys(json.loads(output.getvalue())))


if __name__ == "__main__":
    surface = {
        "names": {path: describe(path) for path in public_paths()},
        "commands": {name: flags(name) for name in COMMANDS},
        "settings": {assignment: settings(assignment) for assignment in ASSIGNMENTS},
        "reports": {command: report_keys(command) for command in REPORTS},
    }
    print(json.dumps(surface, indent=1))

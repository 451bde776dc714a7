"""Describe what programs can call. Run on a release, this prints data/surface-VERSION.json."""

import argparse
import inspect
import json
import pkgutil
from importlib import import_module

MODULES = ("metadata", "reference.compress", "reference.gather", "reference.metadata")
SINGLES = ("nsa_plugin.serving:register", "nsa_plugin.kernels.compress:compress_into_cache")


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
    from nsa_plugin.cli import _parser

    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    actions = commands.choices[command]._actions
    return [
        f"{name} {choice}".strip()
        for action in actions
        for name in action.option_strings or [action.dest]
        for choice in action.choices or [""]
    ]


def public_paths():
    paths = [f"nsa_plugin:{name}" for name in import_module("nsa_plugin").__all__]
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


if __name__ == "__main__":
    names = {path: describe(path) for path in public_paths()}
    commands = {name: flags(name) for name in ("demo", "tiny-model", "check", "replay")}
    print(json.dumps({"names": names, "commands": commands}, indent=1))

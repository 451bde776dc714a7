"""Ops as torch operators, for `torch.compile` and autograd.

A plain eager call goes straight to the op, since torch's dispatcher would cost more than a launch.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import GenericAlias
from typing import Any, TypeVar, cast

import torch

Op = TypeVar("Op", bound=Callable[..., Any])


def is_traced(values: Iterable[object]) -> bool:
    """Whether `torch.compile` or autograd must see a call with these arguments."""
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def operator(
    allocate: Callable[..., Any],
    *,
    results: int = 1,
    mutates: tuple[str, ...] = (),
    backward: Callable[..., torch.Tensor] | None = None,
) -> Callable[[Op], Op]:
    """Register an op that returns `results` tensors, and may take them as `out`.

    `allocate` takes the arguments by name, and returns empty results. `backward` takes the results
    and their gradients, and returns the gradient of the only argument. Without it, a backward pass
    raises an error.
    """

    def register(op: Op) -> Op:
        parameters = dict(inspect.signature(op, eval_str=True).parameters)
        takes_out = parameters.pop("out", None) is not None
        names = tuple(parameters)
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        types = {name: p.annotation for name, p in parameters.items()}
        name = f"nsa_plugin::{op.__name__.lstrip('_')}"

        def named(values: Iterable[object]) -> dict[str, object]:
            return dict(zip(names, values, strict=True))

        def run(*values: object) -> Any:
            return op(**named(values))

        def run_into(outs: list[torch.Tensor], *values: object) -> None:
            op(**named(values), out=outs[0] if results == 1 else tuple(outs))

        returned = torch.Tensor if results == 1 else GenericAlias(tuple, (torch.Tensor,) * results)
        schema = _schema(types, returned, mutates)
        fresh = torch.library.custom_op(name, run, mutates_args=mutates, schema=schema)
        fresh.register_fake(lambda *values: allocate(**named(values)))
        if backward:
            fresh.register_autograd(
                lambda context, *gradients: backward(*context.saved_tensors, *gradients),
                setup_context=_save_results,
            )
        if takes_out:
            schema = _schema({"outs": list[torch.Tensor]} | types, None, ("outs", *mutates))
            into = torch.library.custom_op(
                f"{name}_into", run_into, mutates_args=("outs", *mutates), schema=schema
            )

        @functools.wraps(op)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_traced((*args, *kwargs.values()) if kwargs else args):
                return op(*args, **kwargs)
            given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
            out, values = given.pop("out", None), [given.pop(name) for name in names]
            if given:
                raise TypeError(f"{op.__name__}() has no argument {next(iter(given))!r}")
            if out is None:
                return fresh(*values)
            outs = [out] if results == 1 else list(out)
            if torch.is_grad_enabled() and any(
                isinstance(value, torch.Tensor) and value.requires_grad for value in values + outs
            ):
                raise ValueError("out cannot be given where gradients are needed: use no_grad()")
            into(outs, *values)
            return out

        return cast(Op, call)

    return register


def _schema(types: Mapping[str, Any], returned: Any, mutates: tuple[str, ...]) -> str:
    """Return the schema of an operator that takes arguments of these types, all by position."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=types[name]) for name in types]
    prototype: Any = lambda: None  # noqa: E731 (torch reads only its signature)
    prototype.__signature__ = inspect.Signature(parameters, return_annotation=returned)
    return torch.library.infer_schema(prototype, mutates_args=mutates)


def _save_results(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*(output if isinstance(output, tuple) else [output]))

"""Registers a function as a torch op, and lets eager GPU calls skip the dispatcher."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _increment_version,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.compiler import is_dynamo_compiling

from archkiln.ops.tensors import mismatch

_library = cache(lambda namespace: torch.library.Library(namespace, "FRAGMENT"))
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

Function = TypeVar("Function", bound=Callable[..., Any])


@torch.library.custom_op("archkiln::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, op: str) -> Tensor:
    """An op, so that torch.compile can trace a backward pass that nobody will run."""
    raise NotImplementedError(f"{op} is for inference, and has no backward pass")


_refuse_backward.register_fake(lambda gradient, op: gradient.new_empty(()))


def torch_op(
    name: str, fake: Callable[..., Any], written: int = 0
) -> Callable[[Function], Function]:
    """The decorated function takes a tensor first, and is called with positional arguments.

    It writes to its first `written` arguments. The op's namespace is its top-level package.
    """

    def register(function: Function) -> Function:
        namespace = function.__module__.partition(".")[0]
        names = list(inspect.signature(function).parameters)

        def shapes_only(*arguments: Any) -> Any:
            # One meta tensor brings a real call here, and it must not return uninitialized memory.
            device = arguments[0].device
            for argument, value in zip(names, arguments, strict=False):
                if isinstance(value, Tensor) and value.device != device:
                    raise mismatch(name, argument, f"a tensor on {device}", value)
            return fake(*arguments)

        if written:
            qualified, mutated = f"{namespace}::{name}", names[:written]
            torch.library.custom_op(qualified, function, mutates_args=mutated).register_fake(
                shapes_only
            )
        else:
            _define(namespace, name, function, shapes_only)
        packet = getattr(getattr(torch.ops, namespace), name)
        op, tracked = packet.default, None if written else packet.tracked
        types = [str(argument.type) for argument in op._schema.arguments]
        tensors = tuple((i, kind != "Tensor") for i, kind in enumerate(types) if "Tensor" in kind)

        def call(*arguments: Any) -> Any:
            direct = not (
                is_dynamo_compiling()
                or _len_torch_dispatch_stack()
                or _get_tracing_state()
                or _are_functorch_transforms_active()
            )
            recording = is_grad_enabled()
            for position, optional in tensors:
                tensor = arguments[position]
                if tensor is None and optional:
                    continue
                if type(tensor) not in _PLAIN_TYPES:
                    if not isinstance(tensor, Tensor):
                        found = type(tensor).__name__
                        raise TypeError(
                            f"{name}: {names[position]} should be a tensor, but is {found}"
                        )
                    direct = False
                if recording and tensor.requires_grad:
                    if tracked is None:
                        raise NotImplementedError(
                            f"{namespace}.{name} is for inference, but {names[position]} requires "
                            "grad. Call it under torch.no_grad()."
                        )
                    return tracked(*arguments)
            if not (direct and arguments[0].is_cuda):
                return op(*arguments)
            if written:
                _increment_version(arguments[:written])
            return function(*arguments)

        return cast(Function, call)

    return register


def _define(
    namespace: str, name: str, function: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    library, schema = _library(namespace), torch.library.infer_schema(function, mutates_args=())
    # Only the second overload pays for an autograd kernel written in Python.
    for overload in (name, f"{name}.tracked"):
        library.define(overload + schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(overload, torch.no_grad()(_outside_autocast(function)), "CPU")
        library.impl(overload, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{namespace}::{overload}", fake, lib=library)
    tracked = getattr(getattr(torch.ops, namespace), name).tracked
    _register_refusal(f"{namespace}.{name}", tracked, library)


def _outside_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """The references compute in fp32 or better, which a caller's autocast would undo."""

    def exact(*arguments: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return function(*arguments)

    return exact


def _register_refusal(name: str, op: Any, library: torch.library.Library) -> None:
    """Without this, training through the op would quietly lose its gradients."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse_backward(gradients[-1], name)
        return tuple(
            never.to(described[1]).expand(described[0]) if needed else None
            for described, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(op, backward, setup_context=remember, lib=library)

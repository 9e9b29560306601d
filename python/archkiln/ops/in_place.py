"""Ops that write to their arguments: their registration, and the overlaps that they refuse."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _get_tracing_state, _increment_version, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from archkiln.ops.registry import Function
from archkiln.ops.row_axes import Sizes

Steps = tuple[tuple[int, int], ...]  # of each axis longer than 1: (stride in bytes, size), sorted


def in_place_op(
    name: str, fake: Callable[..., Any], written: int
) -> Callable[[Function], Function]:
    """As torch_op, for a function that writes to its first `written` arguments."""

    def register(function: Function) -> Function:
        names = list(inspect.signature(function).parameters)
        op = torch.library.custom_op(f"archkiln::{name}", function, mutates_args=names[:written])
        op.register_fake(fake)
        schema = getattr(torch.ops.archkiln, name).default._schema
        kinds = [str(argument.type) for argument in schema.arguments]
        tensors = tuple((i, kind != "Tensor") for i, kind in enumerate(kinds) if "Tensor" in kind)

        def call(*arguments: Any) -> None:
            traced = is_dynamo_compiling() or _len_torch_dispatch_stack() or _get_tracing_state()
            for position, optional in tensors:
                tensor = arguments[position]
                if isinstance(tensor, Tensor):
                    traced = traced or type(tensor) not in (Tensor, torch.nn.Parameter)
                    if tensor.requires_grad and torch.is_grad_enabled():
                        raise NotImplementedError(
                            f"archkiln.{name} is for inference, but {names[position]} requires "
                            "grad. Call it under torch.no_grad()."
                        )
                elif tensor is not None or not optional:
                    found = type(tensor).__name__
                    raise TypeError(f"{name}: {names[position]} should be a tensor, but is {found}")
            if traced or not arguments[0].is_cuda:
                op(*arguments)
            else:
                function(*arguments)
                _increment_version(arguments[:written])

        return cast(Function, call)

    return register


def check_apart(op: str, written: Mapping[str, Tensor], read: Mapping[str, Tensor | None]) -> None:
    """No element that is written may be reached a second way."""
    seen: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor in (*written.items(), *read.items()):
        if tensor is None:
            continue
        sharers = seen.setdefault(tensor.untyped_storage().data_ptr(), [])
        for other_name, other in sharers:
            if _share_memory(other, tensor):
                raise ValueError(f"{op}: {other_name} is written, so {name} must not overlap it")
        if name in written:
            sharers.append((name, tensor))
            if not tensor.is_contiguous() and _may_repeat(tensor.shape, tensor.stride()):
                raise ValueError(
                    f"{op}: {name} is written, so its axes must not overlap, but it has the "
                    f"shape {list(tensor.shape)} and the strides {list(tensor.stride())}"
                )


@lru_cache(maxsize=1024)
def _steps(shape: Sizes, strides: Sizes, element_bytes: int) -> Steps:
    axes = zip(strides, shape, strict=True)
    return tuple(sorted((step * element_bytes, size) for step, size in axes if size > 1 and step))


@lru_cache(maxsize=1024)
def _may_repeat(shape: Sizes, strides: Sizes) -> bool:
    steps = _steps(shape, strides, 1)
    expanded = len(steps) < sum(size > 1 for size in shape)
    return expanded or any(step < _span(steps[:i], 1) for i, (step, _) in enumerate(steps))


def _span(steps: Steps, element_bytes: int) -> int:
    return element_bytes + sum(step * (size - 1) for step, size in steps)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not b.numel():
        return False
    a_bytes, b_bytes = a.itemsize, b.itemsize
    steps = _steps(a.shape, a.stride(), a_bytes), _steps(b.shape, b.stride(), b_bytes)
    return _meet(*steps, a_bytes, b_bytes, b.data_ptr() - a.data_ptr())


@lru_cache(maxsize=1024)
def _meet(a: Steps, b: Steps, a_bytes: int, b_bytes: int, gap: int) -> bool:
    """Whether two views share a byte, when b starts `gap` bytes after a. It is exact."""
    if not a and not b:
        return -b_bytes < gap < a_bytes
    # Slices along the longest stride meet or not by the difference of their indices alone.
    step = max(a[-1:] + b[-1:])[0]
    a, a_count = (a[:-1], a[-1][1]) if a and a[-1][0] == step else (a, 1)
    b, b_count = (b[:-1], b[-1][1]) if b and b[-1][0] == step else (b, 1)
    lowest = max(1 - a_count, (-_span(b, b_bytes) - gap) // step + 1)
    highest = min(b_count - 1, (_span(a, a_bytes) - 1 - gap) // step)
    return any(_meet(a, b, a_bytes, b_bytes, gap + i * step) for i in range(lowest, highest + 1))

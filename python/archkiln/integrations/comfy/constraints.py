"""Turns `supports()` into comfy-kitchen's constraints.

An exception does not fall through to the next backend, so whatever we would refuse has to be
found here. The verdict is kept for each combination of shapes, strides, types and options.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from comfy_kitchen.constraints import FunctionConstraints, ValidationResult
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from archkiln.errors import UnsupportedError
from archkiln.integrations.devices import Where, has_kernels, objection, warn_once, where_of

NAME = "archkiln"

Case = tuple[str, dict[str, Any]]  # a function of archkiln.launch, and arguments for supports()


@dataclass(frozen=True, eq=False)
class Op:
    """Both take comfy-kitchen's parameters. `case` gets meta tensors, and may raise to refuse."""

    run: Callable[..., Any]
    case: Callable[..., Case]
    in_place: bool = False


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def require_row_major(name: str, tensor: Tensor) -> None:
    """comfy-kitchen's fakes promise results in the order of the input's axes."""
    require(torch.empty_like(tensor).is_contiguous(), f"the axes of {name} are permuted")


def constraints_of(op: Op) -> Any:
    return FunctionConstraints(call_rules=(partial(_rule, op),))


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def _rule(op: Op, arguments: Mapping[str, Any]) -> Any:
    if is_dynamo_compiling():
        return _untraced_rule(op, arguments)
    described, device = [], None
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            # comfy-kitchen's torch ops turn grad off before they ask, and leave it to its
            # backends to refuse an in-place call.
            if value.requires_grad and (op.in_place or torch.is_grad_enabled()):
                return ValidationResult.fail(name, "archkiln has no backward pass")
            if device is None:
                device = value.device
            elif value.device != device:
                return ValidationResult.fail(name, f"is on {value.device}, and not on {device}")
            value = _Layout(value.shape, value.stride(), value.dtype)
        elif isinstance(value, list):
            value = tuple(value)
        described.append((name, value))
    if device is None:
        return ValidationResult.fail("__call__", "there is no tensor")
    return _verdict(op, where_of(device), tuple(described))


_untraced_rule = torch.compiler.disable(_rule)


@lru_cache(maxsize=4096)
def _verdict(op: Op, where: Where, described: tuple[tuple[str, Any], ...]) -> Any:
    if not has_kernels(where):
        return ValidationResult.fail("__device__", f"no kernel runs on {where}")
    try:
        function, case = op.case(**{name: _stand_in(value) for name, value in described})
    except (UnsupportedError, ValueError, TypeError, IndexError) as error:
        # Malformed calls land here too, and get comfy-kitchen's own errors from the next backend.
        return ValidationResult.fail("__call__", str(error))
    if reason := objection(function, where):
        warn_once(f"archkiln leaves comfy-kitchen's calls on {where} to other backends: {reason}")
        return ValidationResult.fail("__device__", reason)
    if reason := objection(function, where, **case):
        return ValidationResult.fail("__call__", reason)
    return ValidationResult.ok()


def _stand_in(value: Any) -> Any:
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return value

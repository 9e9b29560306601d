"""`supports()` for the device of a tensor, cheap enough to ask on every call."""

import warnings
from functools import cache, lru_cache
from typing import Any, cast

import torch

from archkiln.ops.placement import host_placement
from archkiln.ops.registry import Function
from archkiln.runtime.module import HOST, module_of
from archkiln.runtime.support import supports

# A torch device, or the name of the target that is being emulated on CPU tensors.
Where = torch.device | str


def untraced(function: Function) -> Function:
    """torch.compile calls the function while it traces, and keeps the result."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def where_of(device: torch.device) -> Where:
    if host_placement.get() is not None and device.type == "cpu":
        return module_of().describe(HOST).arch
    return device


def has_kernels(where: Where) -> bool:
    """Whether it is a GPU, real or emulated. It may yet be one that this build does not serve."""
    return isinstance(where, str) or where.type == "cuda"


@lru_cache(maxsize=1024)
def objection(op: str, where: Where, **case: Any) -> str:
    """Why no kernel takes this case there, or ""."""
    if isinstance(where, str):
        return supports(op, target=where, **case).reason
    return supports(op, device=where, **case).reason


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)

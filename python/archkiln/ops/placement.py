"""Where a call runs: how it gets addresses, new tensors and a stream."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from archkiln.errors import UnsupportedError
from archkiln.expressions import Number
from archkiln.runtime.module import module_of


@dataclass(frozen=True, slots=True)
class Placement:
    address: Callable[[Tensor], int]
    empty: Callable[[tuple[int, ...], torch.dtype, int], Tensor]
    stream: Callable[[int], int]


# While this is set, CPU tensors launch on the stand-in driver that serves device -1.
host_placement: ContextVar[Placement | None] = ContextVar("host_placement", default=None)

# These are what Inductor's generated code calls. The public spellings cost microseconds more.
_torch: Any = torch._C
_empty_on_current_device = _torch._dynamo.guards._empty_strided_cuda
_current_device: Any = getattr(_torch, "_cuda_getDevice", None)
_current_stream: Any = getattr(_torch, "_cuda_getCurrentRawStream", None)


@lru_cache(maxsize=1024)
def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides[:-1]))


def _empty_on_gpu(shape: tuple[int, ...], dtype: torch.dtype, device: int) -> Tensor:
    if device != _current_device():
        return torch.empty(shape, dtype=dtype, device=torch.device("cuda", device))
    return _empty_on_current_device(shape, _packed_strides(shape), dtype)  # type: ignore[no-any-return]


GPU = Placement(Tensor.data_ptr, _empty_on_gpu, _current_stream)


def off_gpu(
    function: str, tensor: Tensor, package: str = "archkiln", /, **codes: Number
) -> Placement | None:
    """None means that the reference runs. It refuses the same arguments as the kernels."""
    if not tensor.is_cpu:
        raise UnsupportedError(f"{function} cannot run on {tensor.device}: it needs CUDA or ROCm")
    placement, module = host_placement.get(), module_of(package)
    if placement is not None and not module.serves_host:
        raise UnsupportedError(
            f"{function} cannot run in this emulator: give emulator.device package={package!r}"
        )
    if placement is None and (reason := module.manifest.objection(function, None, codes)):
        raise UnsupportedError(f"{function} cannot run on cpu: {reason}")
    return placement

"""A chain of launches, worked out once for its sizes. Running it only fills in addresses."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.placement import Placement
from archkiln.runtime.module import module_of

_ALIGNMENT = 256


@dataclass(frozen=True)
class At:
    """Some bytes into the tensor that a program is given under this name."""

    tensor: str
    offset: int = 0

    def __add__(self, more: int) -> "At":
        return At(self.tensor, self.offset + more)


class Layout:
    """Arrays that share one allocation."""

    def __init__(self, name: str) -> None:
        self.name, self.bytes = name, 0
        self._arrays: dict[str, tuple[int, tuple[int, ...], torch.dtype]] = {}

    def add(self, array: str, *shape: int, dtype: torch.dtype = torch.float32) -> At:
        self._arrays[array] = self.bytes, shape, dtype
        self.bytes += -(-prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return self.at(array)

    def at(self, array: str, row: int = 0) -> At:
        offset, shape, dtype = self._arrays[array]
        return At(self.name, offset + row * prod(shape[1:]) * dtype.itemsize)

    def views(self, allocation: Tensor) -> dict[str, Tensor]:
        return {
            array: allocation[offset:][: prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for array, (offset, shape, dtype) in self._arrays.items()
        }


class Program:
    def __init__(self) -> None:
        self._steps: list[tuple[str, list[Any], list[tuple[int, str, int]], slice]] = []

    def launch(self, function: str, **arguments: Any) -> None:
        """Pointers are `At`s. An argument that is left out, or None, is 0."""
        entry = module_of().manifest.data["functions"][function]
        values = [arguments.pop(name, None) or 0 for name in entry["arguments"]]
        if arguments:
            raise TypeError(f"{function} has no argument {min(arguments)!r}")
        pointers = [(i, v.tensor, v.offset) for i, v in enumerate(values) if isinstance(v, At)]
        before = entry["before_stream"]
        self._steps.append((function, values, pointers, slice(before, before)))

    def run(self, place: Placement, device: int, **tensors: Tensor | None) -> None:
        """A tensor that is None is a null pointer."""
        address, stream = place.address, place.stream(device)
        bases = {name: 0 if tensor is None else address(tensor) for name, tensor in tensors.items()}
        for function, template, pointers, placement in self._steps:
            values = template.copy()
            for position, tensor, offset in pointers:
                values[position] = bases[tensor] + offset
            values[placement] = device, stream
            getattr(launch, function)(*values)

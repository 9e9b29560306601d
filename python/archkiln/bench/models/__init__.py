"""Models with random weights. Each is defined once, and runs on any side's kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

HEAD_DIM = 128

Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


@dataclass(frozen=True)
class Side:
    """`build(wrap)` gives a call that runs the model, with its repeated part wrapped by `wrap`."""

    build: Callable[[Wrap], Callable[[], Tensor]]
    held: Any  # the weights, inputs and caches that it needs, in any nest of containers

    def held_bytes(self) -> int:
        storages = (t.untyped_storage() for t in tree_leaves(self.held) if isinstance(t, Tensor))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@dataclass(frozen=True)
class Contest:
    sides: dict[str, Side]
    error_of: Callable[[Tensor], float]  # against the same model in plain fp32 torch


def unwrapped(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return function

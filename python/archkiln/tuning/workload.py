"""How to call an op for tuning, which its package declares in a module named `workloads`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from archkiln.errors import ArchkilnError
from archkiln.names import suggest

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    # draw(*shape, dtype=, device=, **options) gives the op's call on fresh random tensors.
    draw: Callable[..., partial[Any]]
    # The shape's axes. Held-out sizes are multiples of each one's number, and 0 keeps it fixed.
    axes: Mapping[str, int]
    shapes: Sequence[Shape]
    # The first of each is used in the search, and all of them in the confirmation.
    dtypes: Sequence[str] = ("bfloat16", "float16")
    options: Sequence[Mapping[str, Any]] = field(default_factory=lambda: [{}])
    # Relative L2 distance from today's result, for kernels that do not promise the same bits.
    tolerance: float = 0.005


@dataclass(frozen=True)
class Trial:
    """One call of a workload."""

    shape: Shape
    dtype: str
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options)
        return " ".join(["x".join(map(str, self.shape)), self.dtype, *options])


def load_workload(package: str, op: str) -> Workload:
    name = f"{package}.workloads"
    try:
        workloads: dict[str, Workload] = getattr(import_module(name), "WORKLOADS", {})
    except ModuleNotFoundError as error:
        if error.name == name:
            workloads = {}
        elif error.name == "torch":
            raise ArchkilnError("tuning needs torch: install archkiln's [torch] extra") from None
        else:
            raise ArchkilnError(f"{error}. Build the project, and install its wheel.") from None
    if op not in workloads:
        raise ArchkilnError(
            f"the installed {name}.WORKLOADS does not say how to call {op}. Add a Workload, then "
            f"build and install again. {suggest(op, workloads)}"
        )
    return workloads[op]

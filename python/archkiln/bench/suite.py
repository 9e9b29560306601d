"""What a benchmark suite is made of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from archkiln.bench.timers import Call, device_microseconds, sets_for_cold_cache
from archkiln.errors import ArchkilnError

OURS = "archkiln"
PEER = "comfy-kitchen"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """One shape. `make` draws fresh inputs, and gives each contender's call on them with a
    function that finds the relative error of a result."""

    make: Callable[[], tuple[Mapping[str, Call], Callable[[Any], float]]]
    tolerance: float
    bytes_read: int
    work: float  # in the suite's unit, times microseconds
    coarser: Mapping[str, float] = field(default_factory=dict)  # some rivals' own tolerances


@dataclass(frozen=True)
class Result:
    case: str
    microseconds: dict[str, float]
    errors: dict[str, float] = field(default_factory=dict)
    rate: float | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    title: str
    axes: str  # as --shapes takes them
    shapes: Sequence[Shape]
    run: Callable[[Sequence[Shape], torch.dtype], Iterator[Result]]
    unit: str = ""
    # Calls the op once on CPU tensors of a shape, for an estimate, and returns the call's work.
    rehearse: Callable[[Shape, torch.dtype], float] | None = None


def peer(module: str = "comfy_kitchen") -> Any:
    """The rival's module, or None if it is not installed."""
    return import_module(module) if find_spec("comfy_kitchen") else None


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def measured(
    case: Callable[..., Case],
) -> Callable[[Sequence[Shape], torch.dtype], Iterator[Result]]:
    """A suite's `run`, from a function that takes a shape's sizes and a type."""
    return lambda shapes, dtype: (measure(shape, case(*shape, dtype)) for shape in shapes)


def sampled_rows(rows: Tensor, count: int = 256) -> Tensor:
    """Rows spread over the whole, the last among them."""
    step = max(1, len(rows) // count)
    return rows[(len(rows) - 1) % step :: step]


def check_errors(label: str, errors: Mapping[str, float], tolerance: float) -> None:
    for name, error in errors.items():
        if not error <= tolerance:
            raise ArchkilnError(f"{name} is wrong at {label}: its relative error is {error:.3g}")


def measure(shape: Shape, case: Case) -> Result:
    """Nothing is timed before every contender's result has been checked."""
    label = "x".join(map(str, shape))
    first, error_of = case.make()
    errors = {name: error_of(call()) for name, call in first.items()}
    for name, error in errors.items():
        check_errors(label, {name: error}, case.coarser.get(name, case.tolerance))
    sets = [first, *(case.make()[0] for _ in range(sets_for_cold_cache(case.bytes_read) - 1))]
    times = device_microseconds({name: [calls[name] for calls in sets] for name in first})
    return Result(label, times, errors, case.work / times[OURS])

"""The leading axes of several strided tensors, as the few that a kernel walks."""

from collections.abc import Sequence
from typing import NamedTuple

KERNEL_AXES = 3  # as in device/row_axes.h

Sizes = tuple[int, ...]


class Axis(NamedTuple):
    size: int
    strides: Sizes  # one for each tensor


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size == 1 or size == whole for size, whole in pairs)


def broadcast_strides(shape: Sizes, strides: Sizes, rank: int) -> Sizes:
    """The strides of the last `rank` axes, with 0 where the tensor is broadcast."""
    padded = [0] * rank + [step * (size > 1) for size, step in zip(shape, strides, strict=True)]
    return tuple(padded[len(padded) - rank :])


def leading_axes(sizes: Sizes, *strides: Sizes) -> list[Axis]:
    """The first len(sizes) axes of tensors that have these strides."""
    return [Axis(size, tuple(each[i] for each in strides)) for i, size in enumerate(sizes)]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same rows by the fewest axes, in the first tensor's memory order, innermost first."""
    fewest: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda axis: axis.strides):
        if fewest and axis.strides == tuple(fewest[-1].size * s for s in fewest[-1].strides):
            fewest[-1] = Axis(fewest[-1].size * axis.size, fewest[-1].strides)
        else:
            fewest.append(axis)
    return fewest


def as_arguments(axes: Sequence[Axis], tensors: int) -> Sizes | None:
    """A kernel's sizes, then each tensor's strides. None if there are too many axes."""
    if len(axes) > KERNEL_AXES:
        return None
    padded = [*axes, *[Axis(1, (0,) * tensors)] * (KERNEL_AXES - len(axes))]
    strides = (axis.strides[tensor] for tensor in range(tensors) for axis in padded)
    return (*(axis.size for axis in padded), *strides)

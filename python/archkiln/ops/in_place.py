"""The overlaps that ops which write to their arguments refuse."""

from collections.abc import Mapping
from functools import lru_cache

from torch import Tensor

from archkiln.ops.row_axes import Sizes

Steps = tuple[tuple[int, int], ...]  # of each axis longer than 1: (stride in bytes, size), sorted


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

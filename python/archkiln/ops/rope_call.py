"""The torch ops behind the RoPE functions: one tensor or two, to new tensors or in place."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.in_place import check_apart
from archkiln.ops.placement import GPU, Placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.row_axes import (
    Axis,
    Sizes,
    as_arguments,
    broadcast_strides,
    broadcasts,
    leading_axes,
    merged,
)
from archkiln.ops.tensors import FLOAT_CODES, float_code, mismatch, row_shape
from archkiln.reference import rope as reference

_OP = "rope"

# A tensor to rotate, where its result goes, and its norm's weights.
Operand = tuple[Tensor, Tensor, Tensor | None]
Options = tuple[float, int, bool]  # epsilon, rot_dim, split_half
View = tuple[Sizes, Sizes, Sizes]  # an operand's shape, its strides, and those of its result


def _used_shape(freqs: Sizes, x: Sizes, rot_dim: int, split_half: bool) -> Sizes | None:
    """The part of freqs_cis that meets x, or None if it does not fit."""
    rotated = rot_dim or x[-1]
    if rotated % 2 or not 0 <= rotated <= x[-1] or freqs[-3:] != (rotated // 2, 2, 2):
        return None
    if not split_half and len(freqs) - 2 == len(x) > 3 and freqs[2] > x[2] != 1:
        freqs = (*freqs[:2], x[2], *freqs[3:])
    return freqs if broadcasts(freqs[:-3], (1,) * len(freqs) + tuple(x[:-1])) else None


def _check(
    name: str, x: Tensor, freqs: Tensor, scale: Tensor | None, rot_dim: int, split_half: bool
) -> Sizes:
    leading, head_dim = row_shape(_OP, name, x)
    float_code(_OP, name, x.dtype)
    float_code(_OP, "freqs_cis", freqs.dtype)
    if head_dim % 2:
        raise mismatch(_OP, name, "a tensor whose last axis is even", x)
    if rot_dim % 2 or not 0 <= rot_dim <= head_dim:
        raise mismatch(_OP, "rot_dim", f"an even number from 0 to {head_dim}", rot_dim)
    used = _used_shape(freqs.shape, x.shape, rot_dim, split_half)
    if used is None or freqs.device != x.device:
        expected = f"[..., {(rot_dim or head_dim) // 2}, 2, 2] on {x.device}"
        raise mismatch(_OP, "freqs_cis", f"{expected} and broadcast to {list(leading)}", freqs)
    if scale is not None:
        label = "scale" if name == "x" else f"{name}_scale"
        float_code(_OP, label, scale.dtype)
        if scale.shape != (head_dim,) or scale.device != x.device:
            raise mismatch(_OP, label, f"floats [{head_dim}] on {x.device}", scale)
    return used


def _fake_one(x: Tensor, freqs_cis: Tensor, scale: Tensor | None, *options: Any) -> Tensor:
    _check("x", x, freqs_cis, scale, *options[1:])
    return torch.empty_like(x)


def _fake_two(q: Tensor, k: Tensor, freqs_cis: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _check("q", q, freqs_cis, rest[0], *rest[3:])
    _check("k", k, freqs_cis, rest[1], *rest[3:])
    return torch.empty_like(q), torch.empty_like(k)


def _fake_in_place(*arguments: Any) -> None:
    (_fake_one if len(arguments) == 6 else _fake_two)(*arguments)


@torch_op("rope1", _fake_one)
def rotate_one(
    x: Tensor, freqs_cis: Tensor, scale: Tensor | None,
    epsilon: float, rot_dim: int, split_half: bool,
) -> Tensor:  # fmt: skip
    out = torch.empty_like(x)
    _rotate({"x": (x, out, scale)}, freqs_cis, (epsilon, rot_dim, split_half))
    return out


@torch_op("rope", _fake_two)
def rotate_two(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor | None, k_scale: Tensor | None,
    epsilon: float, rot_dim: int, split_half: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    operands = {"q": (q, q_out, q_scale), "k": (k, k_out, k_scale)}
    _rotate(operands, freqs_cis, (epsilon, rot_dim, split_half))
    return q_out, k_out


@torch_op("rope1_", _fake_in_place, written=1)
def rotate_one_in_place(
    x: Tensor, freqs_cis: Tensor, scale: Tensor | None,
    epsilon: float, rot_dim: int, split_half: bool,
) -> None:  # fmt: skip
    check_apart(_OP, {"x": x}, {"freqs_cis": freqs_cis, "scale": scale})
    _rotate({"x": (x, x, scale)}, freqs_cis, (epsilon, rot_dim, split_half))


@torch_op("rope_", _fake_in_place, written=2)
def rotate_two_in_place(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor | None, k_scale: Tensor | None,
    epsilon: float, rot_dim: int, split_half: bool,
) -> None:  # fmt: skip
    read = {"freqs_cis": freqs_cis, "q_scale": q_scale, "k_scale": k_scale}
    check_apart(_OP, {"q": q, "k": k}, read)
    _rotate({"q": (q, q, q_scale), "k": (k, k, k_scale)}, freqs_cis, (epsilon, rot_dim, split_half))


def _rotate(operands: dict[str, Operand], freqs: Tensor, options: Options) -> None:
    if freqs.is_cuda and _launch(GPU, [*operands.values()], freqs, options):
        return
    epsilon, rot_dim, split_half = options
    shapes = [_check(n, x, freqs, w, rot_dim, split_half) for n, (x, _, w) in operands.items()]
    place = GPU if freqs.is_cuda else off_gpu(_OP, freqs, epsilon=epsilon)
    if place is not None and _launch(place, [*operands.values()], freqs, options):
        return
    for (x, out, scale), shape in zip(operands.values(), shapes, strict=True):
        if not x.numel():
            continue
        used = freqs[tuple(map(slice, shape))].reshape(shape[-x.dim() - 2 :])
        if place is None:
            out.copy_(reference.rope(x, used, split_half, scale, epsilon))
            continue
        scale = None if scale is None else scale.contiguous()
        if not _launch(place, [(x, out, scale)], used.contiguous(), options):
            # Packed rows, each with its own matrices, are one axis.
            x = x.clone(memory_format=torch.contiguous_format)
            used = used.expand(*x.shape[:-1], *shape[-3:]).contiguous()
            _launch(place, [(x, x, scale)], used, options)
            out.copy_(x)


def _launch(place: Placement, operands: list[Operand], freqs: Tensor, options: Options) -> bool:
    """False, with nothing done, unless one launch can take these tensors as they are."""
    (q, q_out, q_scale), (k, k_out, k_scale) = operands[0], operands[-1]
    epsilon, rot_dim, split_half = options
    views = [(x.shape, x.stride(), out.stride()) for x, out, _ in operands]
    layout = _layout(freqs.shape, freqs.stride(), rot_dim, split_half, *views)
    where, code, freqs_code = freqs.device, FLOAT_CODES.get(q.dtype), FLOAT_CODES.get(freqs.dtype)
    if layout is None or code is None or freqs_code is None:
        return False
    if k.dtype is not q.dtype or not q.device == where == k.device:
        return False
    address, scales = place.address, (0, 0, 0)
    if q_scale is not None or k_scale is not None:
        if q_scale is None or k_scale is None or q_scale.dtype is not k_scale.dtype:
            return False
        for scale in (q_scale, k_scale):
            fits = scale.shape == layout[:1] and scale.is_contiguous() and scale.device == where
            if not fits or scale.dtype not in FLOAT_CODES:
                return False
        scales = address(q_scale), address(k_scale), FLOAT_CODES[q_scale.dtype]
    device = q.get_device()
    pointers = address(q), address(q_out), address(k), address(k_out), address(freqs)
    rest: Any = (code, freqs_code, split_half, *scales, epsilon, device, place.stream(device))
    launch.rope(*pointers, *layout, *rest)
    return True


@lru_cache(maxsize=1024)
def _layout(
    freqs_shape: Sizes, freqs_strides: Sizes, rot_dim: int, split_half: bool, *views: View
) -> Sizes | None:
    """The kernel's sizes and strides, or None if it cannot walk these tensors."""
    q_shape, k_shape = views[0][0], views[-1][0]
    if not q_shape or len(q_shape) != len(k_shape) or 0 in q_shape + k_shape:
        return None
    head_dim, rank = q_shape[-1], len(q_shape) - 1
    if head_dim % 2 or head_dim != k_shape[-1]:
        return None
    if not all(_used_shape(freqs_shape, shape, rot_dim, split_half) for shape, *_ in views):
        return None
    strides = [
        broadcast_strides(shape, each, rank + 1)
        for shape, *pair in (views[0], views[-1])
        for each in pair
    ]
    turns = broadcast_strides(freqs_shape, freqs_strides, rank + 3)
    if any(each[-1] != 1 for each in strides) or turns[-3:] != (4 * (freqs_shape[-3] > 1), 2, 1):
        return None

    # The heads are an axis that shares its matrices, and the only one where q and k may differ.
    axes = leading_axes(q_shape[:-1], *strides, turns)
    unequal = [i for i in range(rank) if q_shape[i] != k_shape[i]]
    if len(unequal) > 1 or any(turns[i] for i in unequal):
        return None
    if unequal:
        heads, k_heads = axes.pop(unequal[0]), k_shape[unequal[0]]
        axes = merged(axes)
    else:
        axes = merged(axes)
        shared = (axis for axis in axes if not axis.strides[-1])
        heads = max(shared, key=lambda axis: axis.size, default=Axis(1, (0,) * 5))
        axes = [axis for axis in axes if axis is not heads]
        k_heads = heads.size if len(views) == 2 else 0
    walk = as_arguments(axes, len(heads.strides))
    return walk and (head_dim, rot_dim or head_dim, heads.size, k_heads, *heads.strides[:-1], *walk)

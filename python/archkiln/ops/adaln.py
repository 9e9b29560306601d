"""Adaptive layer normalization: a norm without weights, then a scale and a shift."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.placement import GPU, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.row_axes import (
    Sizes,
    as_arguments,
    broadcast_strides,
    broadcasts,
    leading_axes,
    merged,
)
from archkiln.ops.tensors import FLOAT_CODES, float_code, mismatch, row_shape
from archkiln.reference import adaln as reference


def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """layer_norm(x) * (1 + scale) + shift, in x's type. `scale` and `shift` broadcast to x."""
    return _adaln(x, scale, shift, eps)


def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """As adaln, with RMSNorm: the mean is not subtracted."""
    return _rms_adaln(x, scale, shift, eps)


def _check(op: str, x: Tensor, scale: Tensor, shift: Tensor) -> None:
    row_shape(op, "x", x)
    float_code(op, "x", x.dtype)
    for name, term in (("scale", scale), ("shift", shift)):
        float_code(op, name, term.dtype)
        if term.device != x.device or not broadcasts(term.shape, x.shape):
            raise mismatch(
                op, name, f"floats that broadcast to {list(x.shape)} on {x.device}", term
            )


def _fake(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    _check("adaln", x, scale, shift)
    return torch.empty_like(x)


@torch_op("adaln", _fake)
def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return _modulate("adaln", x, scale, shift, eps, True)


@torch_op("rms_adaln", _fake)
def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return _modulate("rms_adaln", x, scale, shift, eps, False)


@lru_cache(maxsize=1024)
def _layout(shape: Sizes, *views: tuple[Sizes, Sizes]) -> Sizes | None:
    """The kernel's width, sizes and strides, or None if it cannot walk these tensors."""
    if not shape or not all(broadcasts(sizes, shape) for sizes, _ in views):
        return None
    strides = [broadcast_strides(*view, len(shape)) for view in views]
    if shape[-1] > 1 and any(each[-1] != 1 for each in strides):
        return None
    walk = as_arguments(merged(leading_axes(shape[:-1], *strides)), len(views))
    return walk and (shape[-1], *walk)


def _modulate(op: str, x: Tensor, scale: Tensor, shift: Tensor, eps: float, center: bool) -> Tensor:
    shape, dtype, terms, where, out = x.shape, x.dtype, scale.dtype, x.device, torch.empty_like(x)
    layout = _layout(
        shape, (shape, x.stride()), (shape, out.stride()),
        (scale.shape, scale.stride()), (shift.shape, shift.stride()),
    )  # fmt: skip
    place = GPU if x.is_cuda else None
    ready = (
        layout is not None
        and dtype in FLOAT_CODES
        and shift.dtype is terms
        and (terms is dtype or terms is torch.float32)
        and scale.device == where == shift.device
    )
    if place is None or layout is None or not ready:
        _check(op, x, scale, shift)
        place = place or off_gpu("adaln", x, width=shape[-1], eps=eps)
        if place is None or not x.numel():
            return out.copy_(reference.adaln(x, scale, shift, eps, center))
        if layout is None or not ready:
            return _modulate_copies(op, x, scale, shift, eps, center, out)
    device, address = x.get_device(), place.address
    rest: Any = (FLOAT_CODES[dtype], FLOAT_CODES[terms], center, eps, device, place.stream(device))
    launch.adaln(address(x), address(out), address(scale), address(shift), *layout, *rest)
    return out


def _modulate_copies(
    op: str, x: Tensor, scale: Tensor, shift: Tensor, eps: float, center: bool, out: Tensor
) -> Tensor:
    """Each call mends one more thing that the kernel cannot read, the cheapest first."""
    width = x.shape[-1]
    if scale.dtype is not shift.dtype or scale.dtype not in (x.dtype, torch.float32):
        return _modulate(op, x, scale.float(), shift.float(), eps, center)
    if width > 1 and any(t.shape[-1:] != (width,) or t.stride(-1) != 1 for t in (x, scale, shift)):
        x, scale, shift = (t.expand(*t.shape[:-1], width).contiguous() for t in (x, scale, shift))
    else:
        x, scale, shift = (t.expand(x.shape).contiguous() for t in (x, scale, shift))
    result = _modulate(op, x, scale, shift, eps, center)
    return result if result.stride() == out.stride() else out.copy_(result)

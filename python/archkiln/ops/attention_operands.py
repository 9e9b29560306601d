"""What dense and sparse attention share: the checks on Q, K and V, and their layouts."""

import math
from typing import Any

import torch
from torch import Tensor

from archkiln.errors import UnsupportedError
from archkiln.ops.tensors import float_code, mismatch
from archkiln.runtime.support import supports

Readable = tuple[Tensor, tuple[int, int, int]]  # with the strides of batch, head and token


def is_available(op: str, device: Any, head_dim: int | None = None) -> bool:
    if not torch.cuda.is_available():
        return False
    device = torch.cuda.current_device() if device is None else device
    return bool(supports(op, device=device, head_dim=head_dim))


def check_alike(op: str, layout: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """What holds whichever of the two middle axes is the tokens'."""
    shape, k_shape = q.shape, k.shape
    if len(shape) != 4 or 0 in shape[1:]:
        raise mismatch(op, "q", f"{layout}, with no empty axis but the first", q)
    if len(k_shape) != 4 or (k_shape[0], k_shape[3]) != (shape[0], shape[3]) or 0 in k_shape[1:]:
        raise mismatch(op, "k", f"{layout}, not empty, with B={shape[0]} and D={shape[3]}", k)
    check_types(op, q, k, v)


def check_types(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype, device = q.dtype, q.device
    float_code(op, "q", dtype)
    if k.dtype is not dtype or k.device != device:
        raise mismatch(op, "k", f"{dtype} on {device}", k)
    if v.shape != k.shape or v.dtype is not dtype or v.device != device:
        raise mismatch(op, "v", f"{dtype} {list(k.shape)} on {device}", v)


def softmax_scale(op: str, scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise UnsupportedError(f"{op}: scale should be finite in float32, but is {scale}")
    return scale


def readable(x: Tensor) -> Readable:
    """The tensor, or a copy with adjacent channels."""
    batch, heads, tokens, head_dim = x.shape
    strides = x.stride()
    if strides[3] != 1 and head_dim > 1:
        x = x.contiguous()
        strides = x.stride()
    # An axis of one element may have any stride, which must not look like misalignment.
    return x, (strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2] * (tokens > 1))

"""Adaptive layer normalization."""

import torch
from torch import Tensor


def normalize(x: Tensor, eps: float, center: bool) -> Tensor:
    """LayerNorm over the last axis if `center`, and otherwise RMSNorm. Neither has weights."""
    if center:
        x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float = 1e-6,
    center: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The result in `dtype`."""
    return normalize(x.to(dtype), eps, center) * (1 + scale.to(dtype)) + shift.to(dtype)

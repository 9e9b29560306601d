"""The kernels that a model is built from, for each side. Layers are tuples of a side's tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from archkiln.bench.models import HEAD_DIM
from archkiln.ops.adaln import rms_adaln
from archkiln.ops.rope import rms_rope_split_half_
from archkiln.reference.adaln import adaln
from archkiln.reference.rope import rope

Layer = tuple[Tensor, ...]


class Kernels(NamedTuple):
    linear: Callable[..., Tensor]
    attention: Callable[[Tensor, Tensor, Tensor], Tensor]
    norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] = rms_adaln
    rope_: Callable[..., Any] = rms_rope_split_half_


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def heads_of(x: Tensor) -> Tensor:
    return x.view(*x.shape[:-1], -1, HEAD_DIM)


def in_fp32(float_linear: Callable[..., Tensor]) -> Kernels:
    """The yardstick: none of our kernels, and each weight widened as it is used."""

    def wide_linear(x: Tensor, layer: Layer, **options: Any) -> Tensor:
        return float_linear(x, (layer[0].float(),), **options)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return scaled_dot_product_attention(q, k, v)

    def rope_(q: Tensor, k: Tensor, freqs: Tensor, *rest: Any) -> None:
        for x, scale in zip((q, k), rest, strict=False):
            x.copy_(rope(x, freqs, True, scale, rest[2]))

    return Kernels(wide_linear, attention, partial(adaln, center=False), rope_)


def gaussian_weight(k: int, n: int, dtype: torch.dtype, device: str) -> Tensor:
    """[n, k], which keeps the size of its input."""
    return torch.randn(n, k, dtype=dtype, device=device).mul_(k**-0.5)


def biased_linear(x: Tensor, layer: Layer, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer[0], bias)

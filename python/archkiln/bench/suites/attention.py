"""Dense int8 attention, and its quantizers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from archkiln.bench.suite import (
    OURS,
    PEER,
    Case,
    Result,
    Shape,
    Suite,
    measured,
    peer,
    relative_error,
    sampled_rows,
)
from archkiln.bench.timers import Call, host_microseconds
from archkiln.ops.int8_attention import (
    PrequantizedInt8Attention,
    int8_attention,
    int8_attention_from_prequantized,
    prequantize_int8_attention,
)
from archkiln.reference import attention as reference

_AXES = "HxLqxLkxD"
_STANDARD = [
    (24, 4608, 4608, 128),
    (56, 14850, 14850, 128),
    (40, 32760, 32760, 128),
    (32, 8192, 8192, 64),
]
_OTHERS = [
    (24, 1024, 1024, 128),
    (40, 14000, 512, 128),
    (16, 4096, 4096, 128),
    (24, 7145, 7145, 128),
    (12, 32760, 32760, 128),
    (2, 32760, 32760, 128),
    (16, 4096, 4096, 256),
]
Operands = tuple[Tensor, Tensor, Tensor]


def fused_views(shape: Shape, dtype: torch.dtype) -> Operands:
    """Gaussian Q, K and V, as views of one projection."""
    heads, queries, keys, head_dim = shape
    fused = torch.randn(1, max(queries, keys), 3, heads, head_dim, dtype=dtype, device="cuda")
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    return q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]


def vendor_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(backends, set_priority=True):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])


def _error_against(qkv: Operands) -> Callable[[Tensor], float]:
    rows = sampled_rows(torch.arange(qkv[0].shape[2], device="cuda"), 64)
    return lambda out: relative_error(out[:, :, rows], reference.attention(*qkv, rows=rows))


def _operations(shape: Shape) -> float:
    heads, queries, keys, head_dim = shape
    return 4 * heads * queries * keys * head_dim / 1e6


def _elements(shape: Shape) -> int:
    heads, queries, keys, head_dim = shape
    return heads * (queries + 2 * keys) * head_dim


def attention_case(heads: int, queries: int, keys: int, head_dim: int, dtype: torch.dtype) -> Case:
    shape, rival = (heads, queries, keys, head_dim), peer()

    def make() -> tuple[dict[str, Call], Callable[[Any], float]]:
        qkv = fused_views(shape, dtype)
        calls: dict[str, Call] = {OURS: partial(int8_attention, *qkv)}
        if rival:
            calls[PEER] = partial(rival.int8_attention, *qkv)
        calls["cuDNN" if torch.version.cuda else "torch"] = partial(vendor_attention, *qkv)
        return calls, _error_against(qkv)

    return Case(make, 0.02, 2 * _elements(shape), _operations(shape))


def quantize_case(heads: int, queries: int, keys: int, head_dim: int, dtype: torch.dtype) -> Case:
    shape, rival = (heads, queries, keys, head_dim), peer()

    def attend(quantized: Any) -> Any:
        if isinstance(quantized, PrequantizedInt8Attention):
            return int8_attention_from_prequantized(quantized)
        return rival.int8_attention_from_prequantized(quantized)

    def make() -> tuple[dict[str, Call], Callable[[Any], float]]:
        qkv = fused_views(shape, dtype)
        calls: dict[str, Call] = {OURS: partial(prequantize_int8_attention, *qkv)}
        if rival:
            calls[PEER] = partial(rival.prequantize_int8_attention, *qkv)
        return calls, lambda quantized: _error_against(qkv)(attend(quantized))

    return Case(make, 0.02, 2 * _elements(shape), 3 * _elements(shape) / 1e6)


def _host(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    rival = peer()
    for shape in shapes:
        qkv = fused_views(shape, dtype)
        calls: dict[str, Call] = {OURS: partial(int8_attention, *qkv)}
        if rival:
            calls[PEER] = partial(rival.int8_attention, *qkv)
        calls["torch"] = partial(scaled_dot_product_attention, *qkv)
        yield Result("x".join(map(str, shape)), host_microseconds(calls))


def _rehearse(shape: Shape, dtype: torch.dtype) -> float:
    heads, queries, keys, head_dim = shape
    q, k, v = (torch.empty(1, heads, n, head_dim, dtype=dtype) for n in (queries, keys, keys))
    int8_attention(q, k, v)
    return _operations(shape)


SUITES = {
    "attention": Suite(
        "int8_attention", _AXES, _STANDARD, measured(attention_case), "TOPS", _rehearse
    ),
    "attention-other": Suite(
        "int8_attention, short and other shapes", _AXES, _OTHERS, measured(attention_case), "TOPS"
    ),
    "attention-quantize": Suite(
        "Quantizing Q, K and V", _AXES, _STANDARD, measured(quantize_case), "TB/s"
    ),
    "attention-host": Suite("Host cost of int8_attention", _AXES, [(2, 256, 256, 128)], _host),
}

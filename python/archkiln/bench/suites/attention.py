"""Dense int8 attention, and its quantizers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from archkiln.bench.activations import LAYERS, activations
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
from archkiln.errors import ArchkilnError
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
# Image models' self-attention, and video models' attention to their text.
_SHORT = [
    (16, 729, 729, 72),
    (24, 1024, 1024, 128),
    (40, 1024, 1024, 64),
    (16, 1024, 1024, 80),
    (24, 1536, 1536, 128),
    (24, 2304, 2304, 128),
    (16, 4096, 4096, 40),
    (20, 4096, 4096, 64),
    (32, 4096, 4096, 72),
    (48, 4429, 4429, 64),
    (30, 4128, 4128, 128),
    (24, 4096, 512, 128),
    (40, 14000, 512, 128),
    (12, 32760, 512, 128),
]
_OTHERS = [
    (16, 4096, 4096, 128),
    (24, 7145, 7145, 128),
    (12, 32760, 32760, 128),
    (2, 32760, 32760, 128),
    (16, 4096, 4096, 256),
]
_FA3, _FA3_FP8 = "FA3", "FA3 fp8"
_VENDOR = "cuDNN" if torch.version.cuda else "torch"
Operands = tuple[Tensor, Tensor, Tensor]


def fused_views(shape: Shape, dtype: torch.dtype) -> Operands:
    """Gaussian Q, K and V, as views of one projection."""
    heads, queries, keys, head_dim = shape
    fused = torch.randn(1, max(queries, keys), 3, heads, head_dim, dtype=dtype, device="cuda")
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    return q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]


def vendor_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(backends, set_priority=True):
        return scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _flash_attention_3(qkv: Operands) -> dict[str, Call]:
    """On Hopper. In fp8 the conversion is not timed, since a fused model may get it for free."""
    modules = [name for name in ("flash_attn_interface", "fa3_fwd_interface") if find_spec(name)]
    if not modules or torch.cuda.get_device_capability() != (9, 0) or not torch.version.cuda:
        return {}
    flash = import_module(modules[0]).flash_attn_func

    def call(*inputs: Tensor) -> Any:
        return flash(*inputs).transpose(1, 2)

    inputs = [x.transpose(1, 2) for x in qkv]
    calls: dict[str, Call] = {_FA3: partial(call, *inputs)}
    if qkv[0].shape[3] % 16 == 0:
        calls[_FA3_FP8] = partial(call, *(x.to(torch.float8_e4m3fn) for x in inputs))
    return calls


def _error_against(qkv: Operands, is_causal: bool = False) -> Callable[[Tensor], float]:
    rows = sampled_rows(torch.arange(qkv[0].shape[2], device="cuda"), 64)
    return lambda out: relative_error(
        out[:, :, rows], reference.attention(*qkv, is_causal=is_causal, rows=rows)
    )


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
        calls[_VENDOR] = partial(vendor_attention, *qkv)
        return calls | _flash_attention_3(qkv), _error_against(qkv)

    return Case(make, 0.02, 2 * _elements(shape), _operations(shape), {_FA3_FP8: 0.08})


def real_case(batch: int, layer: int, dtype: torch.dtype) -> Case:
    if layer not in LAYERS:
        raise ArchkilnError(f"the layer should be one of {LAYERS}, but is {layer}")
    _, heads, tokens, head_dim = activations(layer)[0].shape

    def make() -> tuple[dict[str, Call], Callable[[Any], float]]:
        q, k, v = (x.to("cuda", dtype).repeat(batch, 1, 1, 1) for x in activations(layer))
        calls: dict[str, Call] = {
            OURS: partial(int8_attention, q, k, v, is_causal=True),
            _VENDOR: partial(vendor_attention, q, k, v, is_causal=True),
        }
        return calls, _error_against((q, k, v), is_causal=True)

    shape = (batch * heads, tokens, tokens, head_dim)
    return Case(make, 0.03, _elements(shape), _operations(shape) / 2)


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
    for x in (q, k, v):
        x[:, 0].normal_()  # zeros would take the path for outliers
    int8_attention(q, k, v)
    return _operations(shape)


SUITES = {
    "attention": Suite(
        "int8_attention", _AXES, _STANDARD, measured(attention_case), "TOPS", _rehearse
    ),
    "attention-short": Suite(
        "int8_attention, short sequences", _AXES, _SHORT, measured(attention_case), "TOPS"
    ),
    "attention-real": Suite(
        "Causal int8_attention on SmolLM2's activations",
        "BxLayer",
        [(8, layer) for layer in LAYERS],
        measured(real_case),
        "TOPS",
    ),
    "attention-other": Suite(
        "int8_attention, other shapes", _AXES, _OTHERS, measured(attention_case), "TOPS"
    ),
    "attention-quantize": Suite(
        "Quantizing Q, K and V", _AXES, _STANDARD, measured(quantize_case), "TB/s"
    ),
    "attention-host": Suite("Host cost of int8_attention", _AXES, [(2, 256, 256, 128)], _host),
}

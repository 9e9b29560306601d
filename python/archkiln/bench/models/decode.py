"""One step of a language model shaped like Qwen3, at batch 1: a token in, and logits out."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from archkiln.bench.models import HEAD_DIM, Contest, Side, Wrap, unwrapped
from archkiln.bench.models.kernels import (
    Kernels,
    Layer,
    biased_linear,
    gaussian_weight,
    heads_of,
    in_fp32,
    swiglu,
)
from archkiln.bench.suite import OURS, Shape, relative_error
from archkiln.bench.suites.attention import vendor_attention
from archkiln.bench.suites.norms import rotations
from archkiln.errors import ArchkilnError
from archkiln.ops.w4a16_linear import w4a16_linear
from archkiln.reference import w4a16

_GROUP, _EPS = 128, 1e-6
_HEADS_PER_KV_HEAD = 4


def layer(
    kernels: Kernels, linears: list[Layer], terms: list[Tensor], freqs: Tensor, x: Tensor
) -> Tensor:
    """x is [1, width]. With one token, a residual is a linear layer's bias."""
    to_qkv, to_out, up, down = linears
    cache, zero, norm1, norm2, q_scale, k_scale = terms
    kv_heads = cache.shape[2] // 2
    heads = kv_heads * _HEADS_PER_KV_HEAD

    qkv = heads_of(kernels.linear(kernels.norm(x, norm1, zero, _EPS), to_qkv))[None]
    q, k, _ = qkv.split([heads, kv_heads, kv_heads], 2)
    kernels.rope_(q, k, freqs, q_scale, k_scale, _EPS)
    cache[:, -1:] = qkv[:, :, heads:]
    mixed = kernels.attention(q.transpose(1, 2), *cache.transpose(1, 2).chunk(2, 1))
    x = kernels.linear(mixed.reshape(1, -1), to_out, bias=x[0])

    hidden = swiglu(kernels.linear(kernels.norm(x, norm2, zero, _EPS), up))
    return kernels.linear(hidden, down, bias=x[0])


def _our_linear(x: Tensor, weights: Layer, bias: Tensor | None = None) -> Tensor:
    if len(weights) == 1:
        return biased_linear(x, weights, bias)
    qweight, wscales = weights
    return w4a16_linear(x, qweight, wscales, None, bias, _GROUP)


def _quantized(k: int, n: int, dtype: torch.dtype, device: str) -> tuple[Layer, Layer]:
    """A layer in 4 bits, and the same values as floats, so that the sides compute one function."""
    qweight, wscales, _ = w4a16.quantize(gaussian_weight(k, n, dtype, device), _GROUP, dtype)
    return (qweight, wscales), (w4a16.dequantize(qweight, wscales, None, dtype),)


def contest(
    shape: Shape, dtype: torch.dtype, device: str = "cuda", quantize_head: bool = False
) -> Contest:
    depth, width, heads, mlp, vocabulary, context = shape
    if heads % _HEADS_PER_KV_HEAD or width % _GROUP or mlp % _GROUP:
        raise ArchkilnError(
            f"decode needs heads in fours, and widths that are multiples of {_GROUP}, not {shape}"
        )
    kv_heads, normal = heads // _HEADS_PER_KV_HEAD, partial(torch.randn, dtype=dtype, device=device)
    sizes = [(width, (heads + 2 * kv_heads) * HEAD_DIM), (heads * HEAD_DIM, width)]
    sizes += [(width, 2 * mlp), (mlp, width)]
    stack = [[_quantized(k, n, dtype, device) for k, n in sizes] for _ in range(depth)]
    head = _quantized(width, vocabulary, dtype, device)

    # An RMSNorm is an adaLN whose scale is its weight less one, and whose shift is zero.
    zero, last_norm = torch.zeros(width, dtype=dtype, device=device), normal(width) / 8
    terms = [
        [normal(1, context, 2 * kv_heads, HEAD_DIM), zero, normal(width) / 8, normal(width) / 8]
        + [size + normal(HEAD_DIM) / 8 for size in (2, 1)]
        for _ in range(depth)
    ]
    embeddings, freqs = normal(vocabulary, width), rotations(context, HEAD_DIM, device)[-1].clone()
    token = torch.randint(vocabulary, (1,), device=device)

    def side(kernels: Kernels, form: int, head_form: int, x_type: torch.dtype = dtype) -> Side:
        linears = [[forms[form] for forms in four] for four in stack]

        def step(run_layer: Callable[..., Tensor]) -> Tensor:
            x = embeddings.index_select(0, token).to(x_type)
            for each in zip(linears, terms, strict=True):
                x = run_layer(kernels, *each, freqs, x)
            return kernels.linear(kernels.norm(x, last_norm, zero, _EPS), head[head_form])

        def build(wrap: Wrap) -> Callable[[], Tensor]:
            return partial(step, wrap(layer))

        return Side(build, (linears, terms, embeddings, head[head_form]))

    expected = side(in_fp32(biased_linear), 1, 1, torch.float32).build(unwrapped)()
    sides = {
        OURS: side(Kernels(_our_linear, vendor_attention), 0, 0 if quantize_head else 1),
        "torch": side(Kernels(biased_linear, vendor_attention), 1, 1),
    }
    return Contest(sides, lambda logits: relative_error(logits, expected))

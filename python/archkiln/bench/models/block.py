"""A video transformer's block, as in MiniMax H3, at batch 1."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from archkiln.bench.models import HEAD_DIM, Contest, Side, unwrapped
from archkiln.bench.models.kernels import Kernels, Layer, gaussian_weight, heads_of, in_fp32, swiglu
from archkiln.bench.suite import OURS, PEER, Shape, peer, relative_error
from archkiln.bench.suites.attention import vendor_attention
from archkiln.bench.suites.int8 import group_for
from archkiln.bench.suites.norms import rotations
from archkiln.ops.int8_attention import int8_attention
from archkiln.ops.int8_linear import int8_linear
from archkiln.ops.quantize_int8 import quantize_int8_convrot
from archkiln.ops.tensors import FLOAT_CODES

_ROT_DIM, _EPS = 96, 1e-5


def block(kernels: Kernels, layers: list[Layer], terms: list[Tensor], x: Tensor) -> Tensor:
    to_qkv, to_out, up, down = layers
    freqs, q_scale, k_scale, scale1, shift1, gate1, scale2, shift2, gate2 = terms

    q, k, v = heads_of(kernels.linear(kernels.norm(x, scale1, shift1, _EPS), to_qkv)).chunk(3, 2)
    kernels.rope_(q, k, freqs, q_scale, k_scale, _EPS, _ROT_DIM)
    mixed = kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    del q, k, v
    mixed = mixed.transpose(1, 2).flatten(2)
    x = kernels.linear(mixed, to_out, residual=x, residual_scale=gate1)
    del mixed

    hidden = kernels.linear(kernels.norm(x, scale2, shift2, _EPS), up)
    return kernels.linear(hidden, down, input_act="swiglu", residual=x, residual_scale=gate2)


def _float_linear(x: Tensor, layer: Layer, input_act: str = "", **gated: Tensor) -> Tensor:
    out = linear(swiglu(x) if input_act else x, layer[0])
    return torch.addcmul(gated["residual"], out, gated["residual_scale"]) if gated else out


def _our_linear(x: Tensor, layer: Layer, **options: Any) -> Tensor:
    codes, scales = layer
    return int8_linear(x, codes, scales, None, x.dtype, True, group_for(codes.shape[1]), **options)


def _peer_linear(x: Tensor, layer: Layer, **options: Any) -> Tensor:
    """Its torch op runs what its int8_linear does, and can be compiled."""
    code, group = FLOAT_CODES[x.dtype], group_for(layer[0].shape[1])
    out: Tensor = torch.ops.comfy_kitchen.int8_linear(x, *layer, None, code, True, group, **options)
    return out


def _side(kernels: Kernels, *tensors: Any) -> Side:
    return Side(lambda wrap: partial(wrap(block), kernels, *tensors), tensors)


def contest(shape: Shape, dtype: torch.dtype, device: str = "cuda") -> Contest:
    tokens, width, heads, mlp = shape
    inner, normal = heads * HEAD_DIM, partial(torch.randn, dtype=dtype, device=device)
    sizes = ((width, 3 * inner), (inner, width), (width, 2 * mlp), (mlp, width))
    floats = [(gaussian_weight(k, n, dtype, device),) for k, n in sizes]
    codes = [quantize_int8_convrot(weight, group_for(weight.shape[1])) for (weight,) in floats]
    # Attention averages V down to little, so its gate is large enough for a fault there to show.
    terms = [rotations(tokens, _ROT_DIM, device)[None, :, None].to(dtype)]
    terms += [size + normal(HEAD_DIM) / 8 for size in (2, 1)]
    terms += [size + normal(width) / 8 for size in (0, 0, 4, 0, 0, 1)]
    x = normal(1, tokens, width)

    sides = {
        OURS: _side(
            Kernels(_our_linear, partial(int8_attention, token_major=True)), codes, terms, x
        )
    }
    if device != "cpu" and (rival := peer()):
        theirs = _peer_linear, rival.int8_attention, rival.rms_adaln, rival.rms_rope_split_half_
        sides[PEER] = _side(Kernels(*theirs), codes, terms, x)
    sides["torch"] = _side(Kernels(_float_linear, vendor_attention), floats, terms, x)
    # The error is that of what the block adds to x.
    added = _side(in_fp32(_float_linear), floats, terms, x.float()).build(unwrapped)() - x
    return Contest(sides, lambda out: relative_error(out.float() - x, added))

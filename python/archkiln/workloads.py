"""How `archkiln tune` calls each op. The shapes are those of image, video and language models."""

from functools import partial
from typing import Any

import torch

import archkiln as ak
from archkiln.bench.suites.int8 import group_for
from archkiln.bench.suites.sol import video_like
from archkiln.tuning import Workload

Call = partial[Any]

_LANGUAGE_LAYERS = [
    (2048, 2048), (2048, 4096), (2048, 12288), (6144, 2048),
    (4096, 4096), (4096, 6144), (4096, 24576), (12288, 4096),
]  # fmt: skip
_IMAGE_LAYERS = [(1024, 2048), (1536, 1536), (2048, 8192), (3072, 3072), (3072, 9216)]


def _bytes(rows: int, columns: int, device: str) -> torch.Tensor:
    return torch.randint(-128, 128, (rows, columns), dtype=torch.int8, device=device)


def _quantize(m: int, k: int, rotated: bool = True, **placed: Any) -> Call:
    x = torch.randn(m, k, **placed)
    if rotated:
        return partial(ak.quantize_int8_convrot, x, group_for(k))
    return partial(ak.quantize_int8_rowwise, x)


def _int8_linear(m: int, k: int, n: int, bias: bool = True, **placed: Any) -> Call:
    normal, device = partial(torch.randn, **placed), placed["device"]
    layer = _bytes(n, k, device), torch.rand(n, device=device) / 1000, normal(n) if bias else None
    return partial(ak.int8_linear, normal(m, k), *layer, None, True, group_for(k))


def _w4a16(m: int, k: int, n: int, group: int = 64, awq: bool = False, **placed: Any) -> Call:
    normal = partial(torch.randn, **placed)
    scales = normal(k // group, n) / 100
    zeros, bias = (normal(k // group, n) / 100, normal(n)) if awq else (None, None)
    codes = _bytes(n, k // 2, placed["device"])
    return partial(ak.w4a16_linear, normal(m, k), codes, scales, zeros, bias, group)


def _svdquant(m: int, k: int, n: int, rank: int = 32, **placed: Any) -> Call:
    normal = partial(torch.randn, **placed)
    weights = _bytes(n, k // 2, placed["device"]), normal(k // 64, n) / 200
    low_rank = normal(k, rank) * k**-0.5, normal(n, rank) * rank**-0.5
    smooth = torch.rand(k, **placed) + 0.5
    return partial(ak.svdquant_linear, normal(m, k), *weights, smooth, *low_rank, normal(n))


def _attention(
    heads: int, queries: int, keys: int, head_dim: int, batch: int = 1, **placed: Any
) -> Call:
    sizes = ((batch, tokens, heads, head_dim) for tokens in (queries, keys, keys))
    return partial(ak.int8_attention, *(torch.randn(s, **placed).transpose(1, 2) for s in sizes))


def _sol(heads: int, tokens: int, head_dim: int, **placed: Any) -> Call:
    q, k, v = (video_like((1, tokens, heads, head_dim), **placed) for _ in "qkv")
    return partial(ak.sol_attn, q, k, v)


def _rope(heads: int, tokens: int, head_dim: int, normed: bool = False, **placed: Any) -> Call:
    q, k = (torch.randn(1, tokens, heads, head_dim, **placed) for _ in "qk")
    freqs = torch.randn(1, tokens, 1, head_dim // 2, 2, 2, device=placed["device"])
    if normed:
        return partial(ak.rms_rope_split_half, q, k, freqs, torch.randn(head_dim, **placed))
    return partial(ak.apply_rope, q, k, freqs)


def _adaln(m: int, width: int, rms: bool = False, **placed: Any) -> Call:
    x, scale, shift = (torch.randn(1, rows, width, **placed) for rows in (m, 1, 1))
    return partial(ak.rms_adaln if rms else ak.adaln, x, scale, shift)


WORKLOADS = {
    "quantize_int8": Workload(
        _quantize,
        {"M": 1, "K": 64},
        [
            (m, k)
            for m in (256, 1024, 4096, 16384, 49152)
            for k in (1024, 1536, 2048, 3072, 4096, 5376, 8192, 14336)
            if m * k < 2**28
        ],
        options=[{}, {"rotated": False}],
    ),
    "int8_linear": Workload(
        _int8_linear,
        {"M": 1, "K": 128, "N": 64},
        [(m, *layer) for m in (1, 4, 16) for layer in _LANGUAGE_LAYERS]
        + [(m, *layer) for m in (77, 160, 300, 512) for layer in _LANGUAGE_LAYERS + _IMAGE_LAYERS]
        + [(m, *layer) for m in (1024, 4096) for layer in _IMAGE_LAYERS],
        options=[{}, {"bias": False}],
    ),
    "w4a16_linear": Workload(
        _w4a16,
        {"M": 1, "K": 128, "N": 64},
        [
            (m, *layer)
            for m in (1, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024)
            for layer in _LANGUAGE_LAYERS
        ],
        options=[{}, {"group": 128, "awq": True}],
    ),
    "svdquant": Workload(
        _svdquant,
        {"M": 1, "K": 256, "N": 64},
        [(m, *layer) for m in (77, 512, 4096) for layer in _IMAGE_LAYERS],
    ),
    "int8_attention": Workload(
        _attention,
        {"H": 1, "Lq": 1, "Lk": 1, "D": 0},
        [
            (heads, queries, keys, 128)
            for heads, queries in ((16, 4096), (12, 32760), (40, 14000))
            for keys in (77, 256, 512)
        ]
        + [(24, tokens, tokens, 128) for tokens in (1024, 2048, 4608)],
        options=[{}, {"batch": 2}],
        tolerance=0.02,
    ),
    "sol_attention": Workload(
        _sol,
        {"H": 1, "T": 1, "D": 0},
        [(12, 4096, 128), (12, 15000, 128), (12, 32760, 128)],
        tolerance=0.02,
    ),
    "rope": Workload(
        _rope,
        {"H": 1, "T": 1, "D": 0},
        [(16, 1024, 128), (16, 4096, 128), (24, 4608, 128), (12, 32760, 128), (56, 14850, 128)],
        options=[{}, {"normed": True}],
    ),
    "adaln": Workload(
        _adaln,
        {"M": 1, "D": 64},
        [(m, width) for m in (512, 4096, 16384) for width in (1536, 2048, 3072, 5376)],
        options=[{}, {"rms": True}],
    ),
}

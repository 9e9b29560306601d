"""SVDQuant: the layer, the two exact ops together, and the quantizer alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import archkiln
from archkiln.bench.suite import (
    OURS,
    PEER,
    Case,
    Shape,
    Suite,
    measured,
    peer,
    relative_error,
    sampled_rows,
)
from archkiln.bench.timers import Call
from archkiln.nn import SVDQuantLinear
from archkiln.reference import svdquant as reference

_RANK = 32
_SHAPES = [(4096, 4096, 4096), (4096, 4096, 12288), (4096, 12288, 4096), (8192, 4096, 12288)]
Made = tuple[dict[str, Call], Callable[[Any], float]]


def _inputs(m: int, k: int, n: int, dtype: torch.dtype, rank: int = _RANK) -> tuple[Tensor, ...]:
    """x, then from_packed's arguments."""
    normal = partial(torch.randn, dtype=dtype, device="cuda")
    wgt, wscales = reference.quantize_groups(normal(n, k) * k**-0.5, dtype)
    smooth = torch.rand(k, dtype=dtype, device="cuda") + 0.5
    down, up = normal(k, rank) * k**-0.5, normal(n, rank) * rank**-0.5
    return normal(m, k), wgt, wscales, smooth, down, up, normal(n)


def _libraries() -> dict[str, Any]:
    return {OURS: archkiln} | ({PEER: rival} if (rival := peer()) else {})


def layer_case(m: int, k: int, n: int, dtype: torch.dtype) -> Case:
    def make() -> Made:
        x, *tensors = _inputs(m, k, n, dtype)
        wgt, wscales, smooth, down, up, bias = tensors
        dense = reference.dequantize_groups(wgt, wscales) / smooth + up.double() @ down.double().T
        layer = SVDQuantLinear.from_packed(wgt, wscales, smooth, down, up, bias)
        calls: dict[str, Call] = {
            OURS: partial(layer, x),
            "torch": partial(linear, x, dense.to(dtype), bias),
        }
        return calls, lambda out: relative_error(
            sampled_rows(out), sampled_rows(x).double() @ dense.T + bias
        )

    # Rounding Gaussian activations to 4 bits costs about 0.08 here.
    return Case(make, 0.1, m * k * dtype.itemsize + n * k // 2, 2 * m * k * n / 1e6)


def exact_case(m: int, k: int, n: int, dtype: torch.dtype) -> Case:
    def make() -> Made:
        x, wgt, wscales, smooth, down, up, bias = _inputs(m, k, n, dtype)

        def both(library: Any) -> Any:
            act, ascales, lora_act = library.quantize_svdquant_w4a4(x, smooth, down)
            return library.scaled_mm_svdquant_w4a4(act, wgt, ascales, wscales, lora_act, up, bias)

        calls: dict[str, Call] = {
            name: partial(both, library) for name, library in _libraries().items()
        }
        return calls, lambda out: relative_error(
            sampled_rows(out[:m]),
            reference.layer(sampled_rows(x), wgt, wscales, smooth, down, up, bias),
        )

    # Quantizers that round differently disagree on about one code in 200.
    return Case(make, 0.03, m * k * dtype.itemsize + n * k // 2, 2 * m * k * n / 1e6)


def quantize_case(m: int, k: int, dtype: torch.dtype, rank: int = _RANK) -> Case:
    def make() -> Made:
        x, _, _, smooth, down, _, _ = _inputs(m, k, 1, dtype, rank)

        def error(result: tuple[Tensor, Tensor, Tensor]) -> float:
            codes, scales, lora_act = (
                sampled_rows(t[:m]) for t in (result[0], result[1].T, result[2])
            )
            restored = reference.dequantize_groups(codes, scales.T)
            return relative_error(
                restored, reference.smoothed(sampled_rows(x), smooth)
            ) + relative_error(lora_act, sampled_rows(x).double() @ down.double())

        libraries = _libraries().items()
        return {
            name: partial(lib.quantize_svdquant_w4a4, x, smooth, down) for name, lib in libraries
        }, error

    return Case(make, 0.14, m * k * dtype.itemsize, m * k * (dtype.itemsize + 0.5) / 1e6)


def _rehearse_layer(shape: Shape, dtype: torch.dtype) -> float:
    m, k, n = shape
    zeros = partial(torch.zeros, dtype=dtype)
    weights = (torch.zeros(n, k // 2, dtype=torch.int8), zeros(k // reference.GROUP, n), zeros(k))
    archkiln.svdquant_linear(zeros(m, k), *weights, zeros(k, _RANK), zeros(n, _RANK), zeros(n))
    return 2 * m * k * n / 1e6


SUITES = {
    "svdquant": Suite(
        "SVDQuantLinear", "MxKxN", _SHAPES, measured(layer_case), "TOPS", _rehearse_layer
    ),
    "svdquant-other": Suite(
        "SVDQuantLinear, at other models' shapes",
        "MxKxN",
        [
            (1, 3072, 18432),
            (16, 3072, 3072),
            (77, 4096, 4096),
            (128, 3072, 12288),
            (256, 3072, 3072),
            (512, 3072, 3072),
            (4608, 3072, 21504),
            (4608, 15360, 3072),
            (32760, 1536, 8960),
        ],
        measured(layer_case),
        "TOPS",
    ),
    "svdquant-exact": Suite(
        "SVDQuant's quantizer and exact product", "MxKxN", _SHAPES, measured(exact_case), "TOPS"
    ),
    "svdquant-quantize": Suite(
        "SVDQuant's quantizer with LoRA-down",
        "MxK",
        list(dict.fromkeys(shape[:2] for shape in _SHAPES)),
        measured(quantize_case),
        "TB/s",
    ),
    "svdquant-ranks": Suite(
        "SVDQuant's quantizer with LoRA-down, by rank",
        "MxKxR",
        [
            (m, k, rank)
            for m, k in ((1, 6144), (2200, 8960), (4608, 3072), (6889, 8960))
            for rank in (32, 64, 128, 256, 1024)
        ],
        measured(lambda m, k, rank, dtype: quantize_case(m, k, dtype, rank)),
        "TB/s",
    ),
}

"""Compare the int8 ops with their reference, as tightly as fp32 arithmetic allows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.reference import int8 as reference


def quantize(x: Tensor, group_size: int = 1, seed: int = 0) -> tuple[Tensor, Tensor]:
    if group_size == 1:
        return ak.quantize_int8_rowwise(x, seed)
    return ak.quantize_int8_convrot(x, group_size, seed)


def dequantize(
    codes: Tensor, scales: Tensor, group_size: int = 1, out_dtype: torch.dtype | None = None
) -> Tensor:
    if group_size == 1:
        return ak.dequantize_int8_simple(codes, scales, out_dtype)
    return ak.dequantize_int8_convrot(codes, scales, group_size, out_dtype)


def assert_quantized(result: Sequence[Tensor], z: Tensor, group_size: int = 1) -> None:
    """Each code is a nearest integer to the exact quotient, give or take fp32 rounding."""
    codes, scales = result
    assert (codes.dtype, codes.shape) == (torch.int8, z.shape)
    expected_scales = reference.quantize(z, group_size)[1]
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    steps = reference.rotate(z, group_size).double() / expected_scales
    assert ((codes - steps).abs() <= 0.502).all()


def assert_rounds_to(out: Tensor, exact: Tensor, magnitude: Tensor | None = None) -> None:
    """`out` is within one rounding of terms as large as `magnitude`."""
    info = torch.finfo(out.dtype)
    magnitude = exact.abs() if magnitude is None else magnitude
    allowed = magnitude * (info.eps / 2 + 4 * torch.finfo(torch.float32).eps) + info.tiny * info.eps
    assert out.shape == exact.shape
    assert ((out.double() - exact).abs() <= allowed).all()


def layer(
    machine: Machine, n: int, k: int, dtype: torch.dtype = torch.bfloat16, bias: bool = True
) -> dict[str, Any]:
    """Weights that use every code, -128 included."""
    return {
        "weight": machine.codes(n, k),
        "weight_scale": (torch.rand(n, 1, device=machine.device) + 0.5) / (74 * k**0.5),
        "bias": machine.randn(n, dtype=dtype) if bias else None,
    }


def check_linear(
    x: Tensor,
    weights: dict[str, Any],
    group_size: int = 1,
    out_dtype: torch.dtype | None = None,
    **residuals: Any,
) -> Tensor:
    """The product is checked exactly, on the codes that the quantizer itself gives."""
    rotation: dict[str, Any] = {"convrot_groupsize": group_size} if group_size > 1 else {}
    out = ak.int8_linear(
        x, **weights, out_dtype=out_dtype, convrot=group_size > 1, **rotation, **residuals
    )
    assert out.dtype == (out_dtype or x.dtype)
    quantized = quantize(x, group_size)
    assert_quantized(quantized, x, group_size)
    product = partial(reference.product, *quantized, **weights)
    exact = product(**residuals)
    terms = [product(bias=None).abs()]
    if weights["bias"] is not None:
        terms.append(weights["bias"].abs())
    magnitude = sum(terms[1:], terms[0])
    if residuals:
        magnitude = magnitude * residuals["residual_scale"].abs() + exact.abs()
    assert_rounds_to(out, exact, magnitude * 1.01 if residuals else magnitude)
    return out


def activated_codes(
    machine: Machine, x: Tensor, group_size: int, act: str, norm_weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What the quantizer makes of act(x), through the raw API."""
    launch, k = ak.launch, x.shape[1] // (2 if act in reference.GATED else 1)
    address = machine.emulator.address if machine.emulator else torch.Tensor.data_ptr
    codes = torch.full((len(x), k), -128, dtype=torch.int8, device=x.device)
    scales = torch.full((len(x), 1), torch.nan, device=x.device)
    norm = {}
    if norm_weight is not None:
        norm = {
            "input_act_weight": address(norm_weight),
            "input_act_weight_dtype": code_of(norm_weight),
        }
    launch.quantize_int8(
        *map(address, (x, codes, scales)), len(x), k, x.stride(0), k, code_of(x), group_size,
        getattr(launch, f"INPUT_ACT_{act.upper()}"), **norm, device=x.get_device(),
    )  # fmt: skip
    return codes, scales


def code_of(tensor: Tensor) -> int:
    return int(getattr(ak.launch, str(tensor.dtype).removeprefix("torch.").upper()))


def activation_inputs(
    machine: Machine, rows: int, k: int, act: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    x = machine.randn(rows, 2 * k if act in reference.GATED else k, dtype=dtype) * 3
    return x, machine.randn(k, dtype=dtype) if act == "rms_norm" else None

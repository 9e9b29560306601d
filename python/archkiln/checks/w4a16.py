"""Compare w4a16_linear with the dequantized product in fp64."""

from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.reference import w4a16 as reference

# Relative L2 error. fp16 has three more bits than bf16.
TOLERANCE = {torch.bfloat16: 0.005, torch.float16: 0.005 / 8}


def layer(
    machine: Machine,
    n: int,
    k: int,
    group_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    zeros: bool = True,
    bias: bool = True,
) -> dict[str, Any]:
    """Every code occurs, and scales differ enough that a wrong group shows."""
    shape = (k // reference.group_width(group_size, k), n)
    scales = (torch.rand(shape, device=machine.device) + 0.25) / (4 * k**0.5)
    return {
        "qweight": machine.codes(n, k // 2),
        "wscales": scales.to(dtype),
        "wzeros": (machine.randn(*shape) * 2 * scales).to(dtype) if zeros else None,
        "bias": machine.randn(n, dtype=dtype) if bias else None,
        "group_size": group_size,
    }


def assert_matches(
    out: Tensor,
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    input_order: Tensor | None = None,
) -> None:
    """Over the whole, and in each element: one wrong element hides in a large norm."""
    exact = reference.product(x, qweight, wscales, wzeros, bias, input_order)
    assert (out.dtype, out.shape) == (x.dtype, exact.shape)
    error = (out - exact).abs()
    if exact.numel() >= 16:
        assert error.norm() <= TOLERANCE[x.dtype] * exact.norm()
    # Each weight is rounded once and so is the result. The weights' errors add like noise, of
    # which this allows about ten standard deviations.
    columns = x.double() if input_order is None else x.double()[..., input_order]
    spread = (columns.square() @ reference.dequantize(qweight, wscales, wzeros).square().T).sqrt()
    assert (error <= torch.finfo(x.dtype).eps * (exact.abs() / 2 + 2 * spread)).all()


def check_linear(x: Tensor, weights: dict[str, Any], input_order: Tensor | None = None) -> Tensor:
    out = ak.w4a16_linear(x, **weights, input_order=input_order)
    assert_matches(out, x, **weights, input_order=input_order)
    return out


def shuffled(machine: Machine, k: int) -> Tensor:
    return torch.randperm(k, dtype=torch.int32, device=machine.device)

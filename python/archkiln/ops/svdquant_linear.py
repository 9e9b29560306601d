"""The whole SVDQuant layer in one call, by the fastest route for the target and shape."""

from math import prod
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.placement import GPU, host_placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.svdquant import check_input_side, check_weights
from archkiln.ops.tensors import (
    aligned_rows,
    axis_code,
    axis_codes,
    check_vector,
    float_code,
    packed,
    row_shape,
)
from archkiln.reference import svdquant as reference

_OP = "svdquant_linear"
_ROUTES = axis_codes("route")


def svdquant_linear(
    x: Tensor,
    wgt: Tensor,
    wscales: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    lora_up: Tensor,
    bias: Tensor | None = None,
    act_unsigned: bool = False,
    route: str = "fastest",
) -> Tensor:
    """(x + shift) / smooth @ W.T + x @ lora_down @ lora_up.T + bias, in x's type.

    The shift is 0.171875 for an unsigned layer, and otherwise 0. The route "w4a4" rounds the
    activations to 4 bits; "int8" needs wgmma, and rotates both operands into 8; "w4a16" keeps them
    in float16 or bfloat16.
    """
    return _layer(x, wgt, wscales, smooth, lora_down, lora_up, bias, act_unsigned, route)


def route_code(route: str) -> int:
    return _ROUTES[route] if route in _ROUTES else axis_code(_OP, "route", _ROUTES, route)


def route_taken(
    wgt: Tensor, rows: int, route: str = "fastest", dtype: torch.dtype = torch.bfloat16
) -> str:
    """The route that `rows` tokens of this type take through these weights, on their device."""
    code = route_code(route)
    if not wgt.is_cuda and host_placement.get() is None:
        return "w4a4" if route == "fastest" else route
    shape, device = (rows, wgt.shape[0], 2 * wgt.shape[1]), wgt.get_device()
    if launch.svdquant_linear_takes_w4a16(*shape, float_code(_OP, "x", dtype), code, device):
        return "w4a16"
    return "int8" if launch.svdquant_linear_takes_int8(*shape, code, device) else "w4a4"


def _shape(
    x: Tensor, wgt: Tensor, wscales: Tensor, smooth: Tensor, lora_down: Tensor, lora_up: Tensor
) -> tuple[tuple[int, ...], int, int, int]:
    leading, k = row_shape(_OP, "x", x)
    where = x.device
    rank = check_input_side(_OP, smooth, lora_down, k, where)
    return leading, check_weights(_OP, wgt, wscales, lora_up, k, rank, where), k, rank


def _fake(x: Tensor, *rest: Any) -> Tensor:
    leading, n, *_ = _shape(x, *rest[:5])
    return x.new_empty((*leading, n))


@torch_op(_OP, _fake)
def _layer(
    x: Tensor,
    wgt: Tensor,
    wscales: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    lora_up: Tensor,
    bias: Tensor | None,
    act_unsigned: bool,
    route: str,
) -> Tensor:
    leading, n, k, rank = _shape(x, wgt, wscales, smooth, lora_down, lora_up)
    m, dtype, bias_code = prod(leading), x.dtype, 0
    code, wanted = float_code(_OP, "x", dtype), route_code(route)
    if bias is not None:
        bias_code, bias = check_vector(_OP, "bias", bias, n, x.device), bias.contiguous()
    wgt, wscales, smooth = packed(wgt, wgt.dtype), packed(wscales, dtype), packed(smooth, dtype)
    lora_down, lora_up = packed(lora_down, dtype), packed(lora_up, dtype)
    place = (
        GPU if x.is_cuda else off_gpu(_OP, x, m=m, n=n, k=k, rank=rank, dtype=code, route=wanted)
    )
    if place is None:
        tensors = (wgt, wscales, smooth, lora_down, lora_up, bias)
        exact = reference.layer(x.reshape(m, k), *tensors, act_unsigned, route_taken(wgt, m, route))
        return exact.to(dtype).view(*leading, n)

    device, address = x.get_device(), place.address
    x, stride = aligned_rows(x, m, k)
    out = place.empty((*leading, n), dtype, device)
    size = launch.svdquant_linear_workspace_bytes(m, n, k, rank, code, wanted, device)
    workspace = place.empty((size,), torch.int8, device)
    launch.svdquant_linear(
        address(x), address(wgt), address(wscales), address(smooth), address(out),
        address(workspace), m, n, k, rank, stride, code, int(act_unsigned), wanted,
        address(lora_down), address(lora_up),
        0 if bias is None else address(bias), bias_code, device, place.stream(device),
    )  # fmt: skip
    return out

"""A linear layer with group-wise 4-bit weights and 16-bit activations."""

from math import prod

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.errors import UnsupportedError
from archkiln.ops.placement import GPU, Placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import (
    FLOAT_CODES,
    aligned_rows,
    check_vector,
    mismatch,
    packed,
    row_shape,
)
from archkiln.reference import w4a16 as reference
from archkiln.runtime.module import module_of

_OP, _FP32_CALL = "w4a16_linear", "w4a16_linear_fp32"
_BYTE_TYPES = (torch.int8, torch.uint8)
_RUN = 8  # the 16-bit elements in 16 bytes
_LONGEST_STRIDE = 2**22


def w4a16_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 64,
    input_order: Tensor | None = None,
) -> Tensor:
    """x[..., input_order] @ W.T + bias, with W = (code - 8) * wscales + wzeros.

    `qweight` is int8 or uint8 [N, K / 2], with unsigned codes and even columns in the low nibbles.
    `wscales` and `wzeros` are [K / group_size, N] in x's type, float16 or bfloat16. A `group_size`
    of -1 means whole rows. `input_order` is int32 [K]. With float16 scales x may also be float32,
    and keeps its range.
    """
    return _w4a16_linear(x, qweight, wscales, wzeros, bias, group_size, input_order)


def gemv_awq_w4a16(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None,
    bias: Tensor | None = None,
    group_size: int = 64,
) -> Tensor:
    """comfy-kitchen's form of w4a16_linear, for any M: x is first cast to the type of `wscales`."""
    if x.dtype is not wscales.dtype and x.is_floating_point():
        x = x.to(wscales.dtype)
    return _w4a16_linear(x, qweight, wscales, wzeros, bias, group_size, None)


def check_weights(
    op: str, k: int, qweight: Tensor, wscales: Tensor, wzeros: Tensor | None, group_size: int
) -> int:
    """Checks that the tensors fit each other and k columns, and returns N."""
    shape, where = qweight.shape, qweight.device
    if len(shape) != 2 or 2 * shape[1] != k or qweight.dtype not in _BYTE_TYPES:
        raise mismatch(op, "qweight", f"int8 or uint8 [N, K / 2] for K = {k}", qweight)
    width = reference.group_width(group_size, k)
    if width <= 0 or k % width:
        check_supported(op, k=k, group_size=group_size)
    n, terms = shape[0], wscales.shape
    if terms != (k // width, n) or wscales.device != where:
        check_supported(op, k=k, group_size=group_size)
        raise mismatch(op, "wscales", f"[{k // width}, {n}] on {where}", wscales)
    if wzeros is not None and (
        wzeros.shape != terms or wzeros.dtype is not wscales.dtype or wzeros.device != where
    ):
        raise mismatch(op, "wzeros", f"{wscales.dtype} {list(terms)} on {where}", wzeros)
    return n


def check_supported(op: str, dtype: torch.dtype | None = None, **codes: int) -> None:
    """Applies the kernels' own rules, so that what passes here is never refused at a launch."""
    if dtype is not None:
        if dtype not in FLOAT_CODES:
            raise UnsupportedError(f"{op}: no kernel takes a dtype of {dtype}")
        codes["dtype"] = FLOAT_CODES[dtype]
    if reason := module_of().manifest.objection(_OP, None, codes):
        shown = "" if dtype is None else f", with {dtype}"
        raise UnsupportedError(f"{op} cannot run{shown}: {reason}")


def _fake(x: Tensor, qweight: Tensor, *_: object) -> Tensor:
    leading, _k = row_shape(_OP, "x", x)
    return x.new_empty((*leading, qweight.shape[0]))


@torch_op(_OP, _fake)
def _w4a16_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    input_order: Tensor | None,
) -> Tensor:
    leading, k = row_shape(_OP, "x", x)
    m, where, dtype = prod(leading), x.device, x.dtype
    if qweight.device != where:
        raise mismatch(_OP, "qweight", f"on {where}", qweight)
    n = check_weights(_OP, k, qweight, wscales, wzeros, group_size)
    wide = dtype is torch.float32 and wscales.dtype is torch.float16
    if not wide and (wscales.dtype is not dtype or dtype not in FLOAT_CODES):
        check_supported(_OP, dtype)
        raise mismatch(_OP, "wscales", f"of x's type, {dtype}", wscales)
    code, bias_code = FLOAT_CODES[dtype], 0
    if bias is not None:
        bias_code, bias = check_vector(_OP, "bias", bias, n, where), bias.contiguous()
    if input_order is not None and (
        input_order.shape != (k,)
        or input_order.dtype is not torch.int32
        or input_order.device != where
    ):
        raise mismatch(_OP, "input_order", f"int32 [{k}] on {where}", input_order)

    place: Placement | None = GPU
    if not x.is_cuda:
        call, codes = (_FP32_CALL, {}) if wide else (_OP, {"dtype": code})
        place = off_gpu(call, x, m=m, n=n, k=k, group_size=group_size, **codes)
    if place is None:
        if wide:
            return reference.narrowed_product(x, qweight, wscales, wzeros, bias, input_order)
        exact = reference.product(x, qweight, wscales, wzeros, bias, input_order, torch.float32)
        return exact.to(dtype)

    device, address = x.get_device(), place.address
    x, x_stride = aligned_rows(x, m, k)
    if not k <= x_stride <= _LONGEST_STRIDE:
        x, x_stride = x.clone(memory_format=torch.contiguous_format), k
    qweight, wscales = packed(qweight, qweight.dtype), _padded(wscales, n)
    if wzeros is not None:
        wzeros = _padded(wzeros, n)
    order_address = gathered_address = 0
    if input_order is not None:
        input_order = packed(input_order, torch.int32)
        gathered = place.empty((m, k), wscales.dtype, device)
        order_address, gathered_address = address(input_order), address(gathered)
    out = place.empty((*leading, n), dtype, device)
    zeros_address = 0 if wzeros is None else address(wzeros)
    bias_address = 0 if bias is None else address(bias)
    if wide:
        size = launch.w4a16_linear_fp32_workspace_bytes(m, n, k)
        workspace = place.empty((size,), torch.int8, device)
        launch.w4a16_linear_fp32(
            address(x), address(qweight), address(wscales), address(out), address(workspace),
            m, n, k, x_stride, group_size, order_address, gathered_address,
            zeros_address, bias_address, bias_code, device, place.stream(device),
        )  # fmt: skip
        return out
    launch.w4a16_linear(
        address(x), address(qweight), address(wscales), address(out),
        m, n, k, x_stride, code, group_size, order_address, gathered_address,
        zeros_address, bias_address, bias_code, device, place.stream(device),
    )  # fmt: skip
    return out


def _padded(terms: Tensor, n: int) -> Tensor:
    """Scales or zeros, with rows of whole 16-byte pieces."""
    if n % _RUN:
        terms = torch.nn.functional.pad(terms, (0, -n % _RUN))
    return packed(terms, terms.dtype)

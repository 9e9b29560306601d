"""SVDQuant's two exact ops: the activation quantizer and the W4A4 product."""

from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.placement import GPU, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import (
    FLOAT_CODES,
    aligned_rows,
    check_matrix,
    check_vector,
    float_code,
    mismatch,
    packed,
)
from archkiln.reference import svdquant as reference
from archkiln.reference.svdquant import GROUP

_QUANTIZE, _PRODUCT = "quantize_svdquant_w4a4", "scaled_mm_svdquant_w4a4"
_BYTES = (torch.int8, torch.uint8)
_TILE = 128


def quantize_svdquant_w4a4(
    x: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    pad_size: int = 256,
    act_unsigned: bool = False,
    lora_x: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed int4 codes [Mp, K/2] of x / smooth, their scales [K/64, Mp] in x's type, and
    (lora_x or x) @ lora_down as fp32 [Mp, R]. Mp is M rounded up to `pad_size`, with zero rows."""
    return _quantize(x, smooth, lora_down, pad_size, act_unsigned, lora_x)


def scaled_mm_svdquant_w4a4(
    act: Tensor,
    wgt: Tensor,
    ascales: Tensor,
    wscales: Tensor,
    lora_act_in: Tensor,
    lora_up: Tensor,
    bias: Tensor | None = None,
    act_unsigned: bool = False,
) -> Tensor:
    """The group-scaled product of the codes, plus lora_act_in @ lora_up.T and the bias.

    The result is [Mp, N], in the type of `wscales`.
    """
    wgt, wscales, lora_up = natural_layout(wgt, wscales, lora_up)
    return _product(act, wgt, ascales, wscales, lora_act_in, lora_up, bias, act_unsigned)


def natural_layout(wgt: Tensor, wscales: Tensor, lora_up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Undo comfy-kitchen's tile-packed layout, which has more axes than the natural one."""
    if wgt.dim() == 4 and wgt.shape[2:] == (GROUP // 2, _TILE):
        tiles = wgt.reshape(*wgt.shape[:2], _TILE, GROUP // 2)
        wgt = tiles.transpose(1, 2).flatten(2).flatten(0, 1)
    if wscales.dim() == 3 and wscales.shape[2] == _TILE:
        wscales = wscales.transpose(0, 1).flatten(1)
    if lora_up.dim() == 3 and lora_up.shape[2] == _TILE:
        lora_up = lora_up.transpose(1, 2).flatten(0, 1)
    return wgt, wscales, lora_up


def check_weights(
    op: str, wgt: Tensor, wscales: Tensor, lora_up: Tensor, k: int, rank: int, device: torch.device
) -> int:
    """Returns N."""
    shape = wgt.shape
    if len(shape) != 2 or 2 * shape[1] != k or wgt.dtype not in _BYTES or wgt.device != device:
        raise mismatch(op, "wgt", f"int8 [N, {k // 2}] on {device}", wgt)
    check_matrix(op, "wscales", wscales, (k // GROUP, shape[0]), device)
    check_matrix(op, "lora_up", lora_up, (shape[0], rank), device)
    return shape[0]


def check_input_side(
    op: str, smooth: Tensor, lora_down: Tensor, k: int, device: torch.device
) -> int:
    """Returns the rank."""
    check_vector(op, "smooth", smooth, k, device)
    shape = lora_down.shape
    if len(shape) != 2 or shape[0] != k or lora_down.device != device:
        raise mismatch(op, "lora_down", f"floats [{k}, R] on {device}", lora_down)
    float_code(op, "lora_down", lora_down.dtype)
    return shape[1]


def _quantized_shape(
    x: Tensor, smooth: Tensor, lora_down: Tensor, pad_size: int
) -> tuple[int, int, int]:
    if x.dim() != 2:
        raise mismatch(_QUANTIZE, "x", "floats [M, K]", x)
    if pad_size < 1:
        raise mismatch(_QUANTIZE, "pad_size", "positive", pad_size)
    m, k = x.shape
    rank = check_input_side(_QUANTIZE, smooth, lora_down, k, x.device)
    return (m + pad_size - 1) // pad_size * pad_size, k, rank


def _fake_quantize(
    x: Tensor, smooth: Tensor, lora_down: Tensor, pad_size: int, *_: Any
) -> tuple[Tensor, ...]:
    rows, k, rank = _quantized_shape(x, smooth, lora_down, pad_size)
    codes = x.new_empty((rows, k // 2), dtype=torch.int8)
    return codes, x.new_empty((k // GROUP, rows)), x.new_empty((rows, rank), dtype=torch.float32)


@torch_op(_QUANTIZE, _fake_quantize)
def _quantize(
    x: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    pad_size: int,
    act_unsigned: bool,
    lora_x: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, k, rank = _quantized_shape(x, smooth, lora_down, pad_size)
    m, dtype = len(x), x.dtype
    code = float_code(_QUANTIZE, "x", dtype)
    if lora_x is not None:
        check_matrix(_QUANTIZE, "lora_x", lora_x, (m, k), x.device)
        lora_x = lora_x.to(dtype)
    smooth, lora_down = packed(smooth, dtype), packed(lora_down, dtype)
    place = GPU if x.is_cuda else off_gpu(_QUANTIZE, x, rows=m, padded_rows=rows, k=k, rank=rank)
    if place is None:
        return reference.quantize(x, smooth, lora_down, rows, act_unsigned, lora_x)

    device, address = x.get_device(), place.address
    x, stride = aligned_rows(x, m, k)
    lora_x_stride = 0
    if lora_x is not None:
        lora_x, lora_x_stride = aligned_rows(lora_x, m, k)
    codes = place.empty((rows, k // 2), torch.int8, device)
    scales = place.empty((k // GROUP, rows), dtype, device)
    lora_act = place.empty((rows, rank), torch.float32, device)
    padded_down = place.empty((k, rank + -rank % 8), dtype, device) if rank % 8 else None
    launch.quantize_svdquant_w4a4(
        address(x), address(smooth), m, rows, k, rank, stride, code,
        address(lora_down), address(codes), address(scales), address(lora_act), int(act_unsigned),
        0 if lora_x is None else address(lora_x), lora_x_stride, device, place.stream(device),
        0 if padded_down is None else address(padded_down),
    )  # fmt: skip
    return codes, scales, lora_act


def _product_shape(
    act: Tensor, wgt: Tensor, ascales: Tensor, wscales: Tensor, lora_act: Tensor, lora_up: Tensor
) -> tuple[int, int, int, int]:
    if act.dim() != 2 or act.dtype not in _BYTES:
        raise mismatch(_PRODUCT, "act", "int8 [M, K / 2]", act)
    m, k, device = act.shape[0], 2 * act.shape[1], act.device
    rank = lora_act.shape[-1] if lora_act.dim() else 0
    check_matrix(_PRODUCT, "ascales", ascales, (k // GROUP, m), device)
    check_matrix(_PRODUCT, "lora_act_in", lora_act, (m, rank), device)
    return m, check_weights(_PRODUCT, wgt, wscales, lora_up, k, rank, device), k, rank


def _fake_product(*arguments: Any) -> Tensor:
    wscales: Tensor = arguments[3]
    return wscales.new_empty(_product_shape(*arguments[:6])[:2])


@torch_op(_PRODUCT, _fake_product)
def _product(
    act: Tensor,
    wgt: Tensor,
    ascales: Tensor,
    wscales: Tensor,
    lora_act: Tensor,
    lora_up: Tensor,
    bias: Tensor | None,
    act_unsigned: bool,
) -> Tensor:
    m, n, k, rank = _product_shape(act, wgt, ascales, wscales, lora_act, lora_up)
    bias_code, out_dtype = 0, wscales.dtype
    if bias is not None:
        bias_code, bias = check_vector(_PRODUCT, "bias", bias, n, act.device), bias.contiguous()
    place = GPU if act.is_cuda else off_gpu(_PRODUCT, act, m=m, n=n, k=k, rank=rank)
    if place is None:
        exact = reference.product(act, wgt, ascales, wscales, lora_act, lora_up, bias, act_unsigned)
        return exact.to(out_dtype)

    # Scales of two types meet in fp32, which holds both.
    dtype = out_dtype if ascales.dtype is out_dtype else torch.float32
    device, address, code = act.get_device(), place.address, FLOAT_CODES[dtype]
    act, wgt = packed(act, act.dtype), packed(wgt, wgt.dtype)
    ascales, wscales = packed(ascales, dtype), packed(wscales, dtype)
    lora_act, lora_up = lora_act.contiguous(), lora_up.contiguous()
    out = place.empty((m, n), dtype, device)
    size = launch.scaled_mm_svdquant_w4a4_workspace_bytes(m, n, k, rank, code, device)
    workspace = place.empty((size,), torch.int8, device)
    launch.scaled_mm_svdquant_w4a4(
        address(act), address(wgt), address(ascales), address(wscales), address(out),
        address(workspace), m, n, k, rank, code, int(act_unsigned),
        address(lora_act), FLOAT_CODES[lora_act.dtype],
        address(lora_up), FLOAT_CODES[lora_up.dtype],
        0 if bias is None else address(bias), bias_code, device, place.stream(device),
    )  # fmt: skip
    return out if dtype is out_dtype else out.to(out_dtype)

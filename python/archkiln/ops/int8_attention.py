"""Dense attention with int8 Q, K and V and uint8 weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops import attention_operands as operands
from archkiln.ops.placement import GPU, Placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import FLOAT_CODES, float_code, mismatch
from archkiln.reference import attention as reference

_OP = "int8_attention"
_MASK_TYPES = {
    torch.bool: launch.MASK_TYPE_BOOL_MASK,
    torch.float16: launch.MASK_TYPE_FP16_MASK,
    torch.bfloat16: launch.MASK_TYPE_BF16_MASK,
    torch.float32: launch.MASK_TYPE_FP32_MASK,
}
_MASK_RUN = 8  # keys that the kernels read at once
_MOST_SLICES, _BLOCKS_TO_FILL_A_GPU = 128, 1024

Sizes = tuple[int, int, int, int, int, int]  # batch, heads, kv_heads, queries, keys, head_dim
Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class PrequantizedInt8Attention:
    """Q, K and V as int8, in an order that only the kind of device that made them can read."""

    tensors: Six  # the codes and then the scales of each
    queries: int
    keys: int
    head_dim: int
    dtype: torch.dtype
    attn_mask: Tensor | None
    is_causal: bool


def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    token_major: bool = False,
) -> Tensor:
    """softmax(scale * q @ k.mT + attn_mask) @ v, for q [B, H, Lq, D] and k, v [B, Hkv, Lk, D].

    The mask broadcasts to [B, H, Lq, Lk], and is bool (true attends) or is added. With `is_causal`,
    query i sees the keys up to i. A query that sees no key gets zeros. With `token_major`, the
    result is a view of a contiguous [B, Lq, H, D], so joining its heads copies nothing.
    """
    return _attention(q, k, v, scale, attn_mask, is_causal, token_major)


def prequantize_int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
) -> PrequantizedInt8Attention:
    """The first half of `int8_attention`. The result keeps no reference to q, k or v."""
    tensors = _prequantize(q, k, v, scale)
    batch, heads, queries, head_dim = q.shape
    _check_mask(attn_mask, (batch, heads, queries, k.shape[2]), q.device)
    return PrequantizedInt8Attention(
        tensors, queries, k.shape[2], head_dim, q.dtype, attn_mask, is_causal
    )


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> Tensor:
    """The second half of `int8_attention`, with the same bits."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise mismatch(_OP, "quantized", "from prequantize_int8_attention", type(quantized))
    return _attend(
        *quantized.tensors, quantized.queries, quantized.keys, quantized.head_dim, quantized.dtype,
        quantized.attn_mask, quantized.is_causal,
    )  # fmt: skip


def int8_attention_is_available(device: Any = None) -> bool:
    """Whether a kernel runs on this GPU, or on the current one."""
    return operands.is_available(_OP, device)


def _sizes(q: Tensor, k: Tensor, v: Tensor) -> Sizes:
    operands.check_alike(_OP, "[B, H, L, D]", q, k, v)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if heads % kv_heads:
        raise mismatch(_OP, "k", f"a tensor whose heads divide q's {heads}", k)
    return batch, heads, kv_heads, queries, keys, head_dim


def _check_mask(mask: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    if mask is None:
        return
    fits = mask.ndim <= 4 and all(
        size == 1 or size == full
        for size, full in zip(mask.shape, shape[4 - mask.ndim :], strict=True)
    )
    if not fits or mask.device != device:
        expected = f"a tensor that broadcasts to {list(shape)} on {device}"
        raise mismatch(_OP, "attn_mask", expected, mask)
    if mask.dtype is not torch.bool:
        float_code(_OP, "attn_mask, unless it is bool,", mask.dtype)


def _readable_mask(mask: Tensor | None, keys: int) -> Tensor | None:
    """Four axes, with rows of whole, aligned runs. What was broadcast is not copied out."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    outer = zip(mask.shape[:3], mask.stride(), strict=False)
    ragged = keys % _MASK_RUN or any(size > 1 and stride % _MASK_RUN for size, stride in outer)
    if ragged or mask.data_ptr() % 16 or mask.shape[3] != keys or mask.stride(3) != 1:
        copy = mask.new_zeros((*mask.shape[:3], keys + -keys % _MASK_RUN))
        copy[..., :keys] = mask
        return copy
    return mask


def _mask_arguments(place: Placement, mask: Tensor | None) -> tuple[int, int, int, int, int]:
    if mask is None:
        return 0, launch.MASK_TYPE_NO_MASK, 0, 0, 0
    batch, head, query = (mask.stride(axis) * (mask.shape[axis] > 1) for axis in range(3))
    return place.address(mask), _MASK_TYPES[mask.dtype], batch, head, query


def _result(empty: Callable[[tuple[int, ...]], Tensor], q: Tensor, token_major: bool) -> Tensor:
    batch, heads, queries, head_dim = q.shape
    if token_major:
        return empty((batch, queries, heads, head_dim)).transpose(1, 2)
    return empty((batch, heads, queries, head_dim))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    _sizes(q, k, v)
    return _result(q.new_empty, q, any(options[3:]))


@torch_op(_OP, _fake_attention)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    mask: Tensor | None,
    is_causal: bool,
    token_major: bool = False,
) -> Tensor:
    batch, heads, _, queries, keys, head_dim = sizes = _sizes(q, k, v)
    scale, dtype = operands.softmax_scale(_OP, scale, head_dim), q.dtype
    _check_mask(mask, (batch, heads, queries, keys), q.device)
    place = GPU if q.is_cuda else off_gpu(_OP, q, head_dim=head_dim)
    if place is None:
        tensors = _quantize_on_cpu(q, k, v, scale)
        exact = _attend_on_cpu(tensors, queries, keys, head_dim, mask, is_causal)
        return _result(q.new_empty, q, token_major).copy_(exact)

    (q, q_strides), (k, k_strides), (v, v_strides) = map(operands.readable, (q, k, v))
    device, address, mask = q.get_device(), place.address, _readable_mask(mask, keys)
    out = _result(lambda shape: place.empty(shape, q.dtype, device), q, token_major)
    workspace = place.empty((launch.int8_attention_workspace_bytes(*sizes),), torch.int8, device)
    launch.int8_attention(
        address(q), address(k), address(v), address(out), address(workspace), *sizes,
        *q_strides, *k_strides, *v_strides, FLOAT_CODES[q.dtype], scale, is_causal,
        *_mask_arguments(place, mask), device, place.stream(device), token_major,
    )  # fmt: skip
    return out.float() if dtype is torch.float32 else out


def _shapes(q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Of the codes and scales."""
    q, k = operands.codes_shape(q_shape), operands.codes_shape(k_shape)
    return [q, q[:3], k, (*k[:2], k[2] // reference.GROUP), k, (*k[:2], k[3])]


_TYPES = (torch.int8, torch.float32) * 3


def _fake_prequantize(q: Tensor, k: Tensor, v: Tensor, scale: Any) -> tuple[Tensor, ...]:
    _sizes(q, k, v)
    described = zip(_shapes(q.shape, k.shape), _TYPES, strict=True)
    return tuple(q.new_empty(shape, dtype=dtype) for shape, dtype in described)


@torch_op("prequantize_int8_attention", _fake_prequantize)
def _prequantize(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Six:
    batch, q_heads, heads, queries, keys, head_dim = sizes = _sizes(q, k, v)
    scale = operands.softmax_scale(_OP, scale, head_dim)
    place = GPU if q.is_cuda else off_gpu(_OP, q, head_dim=head_dim)
    if place is None:
        return _quantize_on_cpu(q, k, v, scale)

    (q, q_strides), (k, k_strides), (v, v_strides) = map(operands.readable, (q, k, v))
    device, address, width = k.get_device(), place.address, reference.width_for(head_dim)
    q_codes, q_scales, k_codes, k_scales, v_codes, v_scales = (
        place.empty(shape, dtype, device)
        for shape, dtype in zip(_shapes(q.shape, k.shape), _TYPES, strict=True)
    )
    slices = max(1, min(_MOST_SLICES, keys // 128, _BLOCKS_TO_FILL_A_GPU // max(1, batch * heads)))
    centre, k_factors, q_factors = (
        place.empty((batch, count, width), torch.float32, device)
        for count in (heads, heads, q_heads)
    )
    maxima = place.empty((batch, heads, slices, width), v.dtype, device)
    q_sizes, kv_sizes = (batch, q_heads, queries, head_dim), (batch, heads, keys, head_dim)
    code, stream = FLOAT_CODES[q.dtype], place.stream(device)
    launch.measure_qkv(
        address(q), address(k), address(v), address(centre), address(q_factors),
        address(k_factors), address(maxima), *sizes, width, slices,
        *q_strides, *k_strides, *v_strides, code, device, stream,
    )  # fmt: skip
    launch.quantize_values(
        address(v), address(v_codes), address(v_scales), *kv_sizes, width, *v_strides, code,
        address(maxima), slices, 0, device, stream,
    )  # fmt: skip
    launch.quantize_keys(
        address(k), address(k_codes), address(k_scales), *kv_sizes, width, *k_strides, code,
        address(centre), address(k_factors), device, stream, independent=1,
    )  # fmt: skip
    launch.quantize_queries(
        address(q), address(q_codes), address(q_scales), *q_sizes, width, *q_strides, code, scale,
        address(q_factors), device, stream, independent=1,
    )  # fmt: skip
    return q_codes, q_scales, k_codes, k_scales, v_codes, v_scales


def _fake_attend(q: Tensor, *rest: Any) -> Tensor:
    queries, _, head_dim, dtype = rest[5:9]
    return q.new_empty((*q.shape[:2], queries, head_dim), dtype=dtype)


@torch_op("int8_attention_from_prequantized", _fake_attend)
def _attend(
    q: Tensor,
    q_scales: Tensor,
    k: Tensor,
    k_scales: Tensor,
    v: Tensor,
    v_scales: Tensor,
    queries: int,
    keys: int,
    head_dim: int,
    dtype: torch.dtype,
    mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    tensors = (q, q_scales, k, k_scales, v, v_scales)
    (batch, heads), kv_heads, where = q.shape[:2], k.shape[1], q.device
    shapes = _shapes((batch, heads, queries, head_dim), (batch, kv_heads, keys, head_dim))
    for tensor, shape, kind in zip(tensors, shapes, _TYPES, strict=True):
        found = (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous())
        if found != (shape, kind, where, True):
            expected = f"made of tensors such as a packed {kind} {list(shape)} on {where}"
            raise mismatch(_OP, "quantized", expected, tensor)
    _check_mask(mask, (batch, heads, queries, keys), where)
    place = GPU if q.is_cuda else off_gpu(_OP, q, head_dim=head_dim)
    if place is None:
        return _attend_on_cpu(tensors, queries, keys, head_dim, mask, is_causal).to(dtype)

    device, mask, half = q.get_device(), _readable_mask(mask, keys), operands.half_type(dtype)
    out, address = place.empty((batch, heads, queries, head_dim), half, device), place.address
    launch.attend_int8(
        address(q), address(q_scales), address(k), address(k_scales), address(v), address(v_scales),
        address(out), batch, heads, kv_heads, queries, keys, head_dim,
        q.shape[3], float_code(_OP, "dtype", half), is_causal,
        *_mask_arguments(place, mask), device, place.stream(device),
    )  # fmt: skip
    return out.float() if dtype is torch.float32 else out


def _quantize_on_cpu(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Six:
    q, k = reference.conditioned(q, k)
    return (
        *reference.quantize_queries(q, scale),
        *reference.quantize_keys(k),
        *reference.quantize_values(v),
    )


def _attend_on_cpu(
    tensors: Six, queries: int, keys: int, head_dim: int, mask: Tensor | None, is_causal: bool
) -> Tensor:
    q, k, v = reference.dequantize(*tensors)
    return reference.attention(
        q[:, :, :queries], k[:, :, :keys], v[:, :, :keys, :head_dim], 1.0, mask, is_causal
    )

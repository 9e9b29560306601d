"""Dense attention with int8 Q, K and V and uint8 weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops import attention_masks as masks
from archkiln.ops import attention_operands as operands
from archkiln.ops.attention_operands import Readable
from archkiln.ops.placement import GPU, Placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import FLOAT_CODES, float_code, mismatch
from archkiln.reference import int8_attention as reference
from archkiln.reference.attention import BLOCK, width_for

_OP = "int8_attention"

Sizes = tuple[int, int, int, int, int, int]  # batch, heads, kv_heads, queries, keys, head_dim
Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Described = list[tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class PrequantizedInt8Attention:
    """Q, K and V as int8, in an order that only the kind of device that made them can read."""

    tensors: Five  # those of reference.int8_attention.Quantized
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
    tensors = _prequantize(q, k, v, scale, attn_mask, is_causal)
    return PrequantizedInt8Attention(
        tensors, q.shape[2], k.shape[2], q.shape[3], q.dtype, attn_mask, is_causal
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


def _sizes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Sizes:
    operands.check_alike(_OP, "[B, H, L, D]", q, k, v)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if heads % kv_heads:
        raise mismatch(_OP, "k", f"a tensor whose heads divide q's {heads}", k)
    if mask is not None:
        masks.check(_OP, mask, (batch, heads, queries, keys), q.device)
    return batch, heads, kv_heads, queries, keys, head_dim


def _result(empty: Callable[[tuple[int, ...]], Tensor], q: Tensor, token_major: bool) -> Tensor:
    batch, heads, queries, head_dim = q.shape
    if token_major:
        return empty((batch, queries, heads, head_dim)).transpose(1, 2)
    return empty((batch, heads, queries, head_dim))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    _sizes(q, k, v, options[1])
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
    *_, keys, head_dim = sizes = _sizes(q, k, v, mask)
    scale = operands.softmax_scale(_OP, scale, head_dim)
    place = GPU if q.is_cuda else off_gpu(_OP, q, head_dim=head_dim)
    if place is None:
        rounded = attention_on_cpu(q, k, v, scale, mask, 0 if is_causal else None)
        return _result(q.new_empty, q, token_major).copy_(rounded)

    (q, q_strides), (k, k_strides), (v, v_strides) = map(operands.readable, (q, k, v))
    device, address, mask = q.get_device(), place.address, masks.readable(mask, keys)
    out = _result(lambda shape: place.empty(shape, q.dtype, device), q, token_major)
    workspace = place.empty((launch.int8_attention_workspace_bytes(*sizes),), torch.int8, device)
    launch.int8_attention(
        address(q), address(k), address(v), address(out), address(workspace), *sizes,
        *q_strides, *k_strides, *v_strides, FLOAT_CODES[q.dtype], scale, is_causal,
        *masks.arguments(place, mask), device, place.stream(device), token_major,
    )  # fmt: skip
    return out


def attention_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, diagonal: int | None
) -> Tensor:
    quantized = reference.quantize(q, k, v, scale, mask, diagonal is not None)
    out = reference.attend(quantized, q.shape[2], k.shape[2], mask, diagonal)
    return _narrowed(out, q.shape[3], q.dtype)


def _narrowed(out: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return out[..., :head_dim].clamp(-largest, largest).to(dtype).contiguous()


def key_shapes(
    batch: int, kv_heads: int, tiles: tuple[int, int, int], width: int, may_refine: bool
) -> Described:
    """Of the factors, the blocks and the low bytes."""
    *heads, blocks = *tiles[:2], tiles[2] * reference.TILE // BLOCK
    return [
        ((batch, kv_heads, 2, width), torch.float32),
        ((*heads, blocks, reference.block_bytes(width)), torch.int8),
        ((*heads, blocks if may_refine else 0, BLOCK * width), torch.int8),
    ]


def _shapes(sizes: Sizes, may_refine: bool) -> Described:
    batch, heads, kv_heads, queries, keys, head_dim = sizes
    rows, width = (batch, heads, (queries + BLOCK - 1) // BLOCK * BLOCK), width_for(head_dim)
    tiles = batch, kv_heads, (keys + reference.TILE - 1) // reference.TILE
    of_queries: Described = [((*rows, width), torch.int8), (rows, torch.float32)]
    return of_queries + key_shapes(batch, kv_heads, tiles, width, may_refine)


def quantize_kv(
    place: Placement,
    q: Readable,
    k: Readable,
    v: Readable,
    sizes: Sizes,
    scale: float,
    mask: Tensor | None,
    is_causal: bool,
    stored: Sequence[Tensor],
    starts: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Fills the `stored` tensors that `key_shapes` describes."""
    device, address = q[0].get_device(), place.address
    factors, blocks, low_bytes = map(address, stored)
    q_starts, k_starts = map(address, starts) if starts else (0, 0)
    launch.quantize_kv(
        address(q[0]), address(k[0]), address(v[0]), factors, blocks, *sizes, width_for(sizes[5]),
        *q[1], *k[1], *v[1], FLOAT_CODES[q[0].dtype], scale, is_causal,
        *masks.arguments(place, mask), low_bytes, q_starts, k_starts, device, place.stream(device),
    )  # fmt: skip


def _fake_prequantize(
    q: Tensor, k: Tensor, v: Tensor, scale: Any, mask: Tensor | None, is_causal: bool
) -> tuple[Tensor, ...]:
    described = _shapes(_sizes(q, k, v, mask), is_causal or mask is not None)
    return tuple(q.new_empty(shape, dtype=dtype) for shape, dtype in described)


@torch_op("prequantize_int8_attention", _fake_prequantize)
def _prequantize(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None, is_causal: bool
) -> Five:
    batch, heads, kv_heads, queries, keys, head_dim = sizes = _sizes(q, k, v, mask)
    scale = operands.softmax_scale(_OP, scale, head_dim)
    place = GPU if q.is_cuda else off_gpu(_OP, q, head_dim=head_dim)
    if place is None:
        return tuple(x.contiguous() for x in reference.quantize(q, k, v, scale, mask, is_causal))  # type: ignore[return-value]

    q_read, k_read, v_read = map(operands.readable, (q, k, v))
    device, address = q.get_device(), place.address
    codes, scales, factors, blocks, low_bytes = (
        place.empty(*each, device) for each in _shapes(sizes, is_causal or mask is not None)
    )
    stored, mask = (factors, blocks, low_bytes), masks.readable(mask, keys)
    quantize_kv(place, q_read, k_read, v_read, sizes, scale, mask, is_causal, stored)
    launch.quantize_q(
        address(q_read[0]), address(factors), address(codes), address(scales), batch, heads,
        kv_heads, queries, head_dim, codes.shape[3], *q_read[1], FLOAT_CODES[q.dtype], scale,
        device, place.stream(device),
    )  # fmt: skip
    return codes, scales, *stored


def _fake_attend(q_codes: Tensor, *rest: Any) -> Tensor:
    queries, _, head_dim, dtype = rest[4:8]
    return q_codes.new_empty((*q_codes.shape[:2], queries, head_dim), dtype=dtype)


@torch_op("int8_attention_from_prequantized", _fake_attend)
def _attend(
    q_codes: Tensor,
    q_scales: Tensor,
    factors: Tensor,
    blocks: Tensor,
    low_bytes: Tensor,
    queries: int,
    keys: int,
    head_dim: int,
    dtype: torch.dtype,
    mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    tensors = reference.Quantized(q_codes, q_scales, factors, blocks, low_bytes)
    (batch, heads), where = q_codes.shape[:2], q_codes.device
    sizes = batch, heads, factors.shape[1], queries, keys, head_dim
    described = _shapes(sizes, is_causal or mask is not None)
    for tensor, (shape, kind) in zip(tensors, described, strict=True):
        found = (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous())
        if found != (shape, kind, where, True):
            expected = f"made of tensors such as a packed {kind} {list(shape)} on {where}"
            raise mismatch(_OP, "quantized", expected, tensor)
    masks.check(_OP, mask, (batch, heads, queries, keys), where)
    place = GPU if q_codes.is_cuda else off_gpu(_OP, q_codes, head_dim=head_dim)
    if place is None:
        out = reference.attend(tensors, queries, keys, mask, 0 if is_causal else None)
        return _narrowed(out, head_dim, dtype)

    device, address, mask = q_codes.get_device(), place.address, masks.readable(mask, keys)
    out = place.empty((batch, heads, queries, head_dim), dtype, device)
    launch.attend_int8(
        address(factors), address(blocks), address(out), *sizes, q_codes.shape[3],
        heads * queries * head_dim, queries * head_dim, head_dim, float_code(_OP, "dtype", dtype),
        is_causal, *masks.arguments(place, mask), address(low_bytes), address(q_codes),
        address(q_scales), 0, 0, 0, 0, 0, 0, 0, device, place.stream(device),
    )  # fmt: skip
    return out

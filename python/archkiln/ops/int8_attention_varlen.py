"""Int8 attention on sequences of different lengths, packed one after another."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops import attention_operands as operands
from archkiln.ops.attention_masks import NO_MASK
from archkiln.ops.int8_attention import attention_on_cpu, key_shapes, quantize_kv
from archkiln.ops.placement import GPU, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import FLOAT_CODES, mismatch
from archkiln.reference.attention import width_for
from archkiln.reference.int8_attention import TILE

_OP = "int8_attention_varlen"


def int8_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """`int8_attention` within each sequence of q [Tq, H, D] and k, v [Tk, Hkv, D].

    Sequence i has the tokens from cu_seqlens[i] up to cu_seqlens[i + 1]. With `is_causal`, its last
    query sees its last key, as in FlashAttention. The kernels need no maximum lengths, which are
    accepted for callers of FlashAttention and SageAttention, and cannot change the result.
    """
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, is_causal)


def _as_batch(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _check(q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor) -> None:
    if q.ndim != 3 or 0 in q.shape[1:]:
        raise mismatch(_OP, "q", "[tokens, H, D], with H and D at least 1", q)
    if k.ndim != 3 or k.shape[2] != q.shape[2] or not k.shape[1] or q.shape[1] % k.shape[1]:
        expected = f"[tokens, Hkv, {q.shape[2]}], where Hkv divides q's {q.shape[1]} heads"
        raise mismatch(_OP, "k", expected, k)
    operands.check_types(_OP, q, k, v)
    for name, starts in (("cu_seqlens_q", q_starts), ("cu_seqlens_k", k_starts)):
        if (
            starts.dtype not in (torch.int32, torch.int64)
            or (starts.ndim, starts.device) != (1, q.device)
            or starts.shape[0] != max(1, q_starts.shape[0])
        ):
            raise mismatch(_OP, name, f"int32 or int64 [sequences + 1] on {q.device}", starts)


def _fake(q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, *_: Any) -> Tensor:
    _check(q, k, v, q_starts, k_starts)
    return q.new_empty(q.shape)


@torch_op(_OP, _fake)
def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scale: float | None,
    is_causal: bool,
) -> Tensor:
    _check(q, k, v, cu_seqlens_q, cu_seqlens_k)
    (queries, heads, head_dim), (keys, kv_heads, _) = q.shape, k.shape
    scale, batch = operands.softmax_scale(_OP, scale, head_dim), len(cu_seqlens_q) - 1
    place = GPU if q.is_cuda else off_gpu("int8_attention", q, head_dim=head_dim)
    if place is None:
        return _on_cpu(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, is_causal)
    if not (batch and queries and keys):
        return q.new_zeros(q.shape)

    q_read, k_read, v_read = (operands.readable(_as_batch(x)) for x in (q, k, v))
    device, address, width = q.get_device(), place.address, width_for(head_dim)
    starts = cu_seqlens_q.int().contiguous(), cu_seqlens_k.int().contiguous()
    shapes = key_shapes(batch, kv_heads, (1, kv_heads, keys // TILE + batch + 1), width, is_causal)
    factors, blocks, low_bytes = stored = [place.empty(*each, device) for each in shapes]
    out = place.empty(tuple(q.shape), q.dtype, device)
    sizes = batch, heads, kv_heads, queries, keys, head_dim
    quantize_kv(place, q_read, k_read, v_read, sizes, scale, None, is_causal, stored, starts)
    launch.attend_int8(
        address(factors), address(blocks), address(out), *sizes, width, 0, head_dim,
        heads * head_dim, FLOAT_CODES[q.dtype], is_causal, *NO_MASK, address(low_bytes), 0, 0,
        address(q_read[0]), *q_read[1], scale, address(starts[0]), address(starts[1]), device,
        place.stream(device),
    )  # fmt: skip
    return out


def _ranges(name: str, starts: Tensor, tokens: int) -> list[slice]:
    listed = starts.tolist()
    if listed[0] or listed[-1] > tokens or listed != sorted(listed):
        raise mismatch(_OP, name, f"rising from 0 to at most {tokens}", listed)
    return [slice(*ends) for ends in pairwise(listed)]


def _on_cpu(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, scale: float, causal: bool
) -> Tensor:
    out = q.new_zeros(q.shape)
    ranges = _ranges("cu_seqlens_q", q_starts, len(q)), _ranges("cu_seqlens_k", k_starts, len(k))
    for rows, columns in zip(*ranges, strict=True):
        own_q, own_k, own_v = map(_as_batch, (q[rows], k[columns], v[columns]))
        queries, keys = own_q.shape[2], own_k.shape[2]
        if queries and keys:
            diagonal = keys - queries if causal else None
            _as_batch(out[rows]).copy_(attention_on_cpu(own_q, own_k, own_v, scale, None, diagonal))
    return out

"""Sol sparse attention: exact over routed blocks of keys, with one pooled term for each other."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from archkiln.ops import attention_operands as operands
from archkiln.ops import sol_arguments as arguments
from archkiln.ops.placement import GPU, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.sol_pipeline import Pipeline, even_parts
from archkiln.ops.tensors import float_code, mismatch
from archkiln.reference import sol as reference
from archkiln.reference.attention import BLOCK

_OP = "sol_attn"
# Heads are independent, so they take turns in a workspace of about this size.
WORKSPACE_BYTES = 2**30


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float = 1.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    sink_q: Sequence[int] | None = None,
    key_bias: Tensor | None = None,
    topk_ratio: float = 0.0,
    tail: bool = True,
    block_len: Tensor | None = None,
    coarse_gate: Tensor | None = None,
    token_aug: int = 0,
    q_offset: int = 0,
    key_order_from: int | None = None,
) -> Tensor:
    """Sparse attention on q [B, Tq, H, D] and k, v [B, Tk, H, D], in blocks of 64 tokens.

    A query block attends exactly to the key blocks whose pooled score is over `tau` deviations, or
    among the best `topk_ratio`; to its neighbours; and to `sink_blocks`. The blocks in `sink_q`
    attend to all. `token_aug` makes up to that many further tokens exact.
    """
    arguments.refuse_row_orders(_OP, key_order_from=key_order_from)
    return _sol_attn(
        q, k, v, tau, scale, sink_blocks, sink_q, key_bias, topk_ratio, tail, block_len,
        coarse_gate, token_aug, q_offset,
    )  # fmt: skip


def sol_attn_is_available(device: Any = None, head_dim: int = 128) -> bool:
    """Whether the kernels run at this head size on this GPU, or on the current one."""
    return operands.is_available(_OP, device, head_dim)


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    operands.check_alike(_OP, "[B, T, H, D]", q, k, v)
    return q.new_empty(q.shape)


def _padded_bias(
    bias: Tensor | None, batch: int, keys: int, block_len: Tensor | None, device: torch.device
) -> Tensor | None:
    """fp32 [batch, keys], with rows of whole blocks and minus infinity where no key is seen."""
    if bias is None:
        return None
    shapes = [(keys,), *(shape for n in (1, batch) for shape in ((n, keys), (n, 1, 1, keys)))]
    if bias.shape not in shapes or bias.device != device:
        expected = f"[{keys}], [{batch}, {keys}] or [{batch} or 1, 1, 1, {keys}] on {device}"
        raise mismatch(_OP, "key_bias", expected, bias)
    rows = bias.reshape(-1, keys)
    padded = torch.zeros(batch, keys + -keys % BLOCK, dtype=torch.float32, device=device)
    if bias.dtype is torch.bool:
        padded[:, :keys].masked_fill_(~rows, -torch.inf)
    else:
        float_code(_OP, "key_bias, unless it is bool,", bias.dtype)
        padded[:, :keys] = rows
    padded.masked_fill_(~reference.live_tokens(keys, block_len, device).flatten(), -torch.inf)
    return padded if bias.dtype is torch.bool else reference.with_masks(padded)


@torch_op(_OP, _fake)
def _sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float,
    scale: float | None,
    sink_blocks: Sequence[int] | None,
    sink_q: Sequence[int] | None,
    key_bias: Tensor | None,
    topk_ratio: float,
    tail: bool,
    block_len: Tensor | None,
    coarse_gate: Tensor | None,
    token_aug: int,
    q_offset: int,
) -> Tensor:
    operands.check_alike(_OP, "[B, T, H, D]", q, k, v)
    (batch, queries, heads, head_dim), keys, where = q.shape, k.shape[1], q.device
    if k.shape[2] != heads:
        raise mismatch(_OP, "k", f"a tensor with q's {heads} heads", k)
    sizes = (queries, keys, head_dim)
    settings = arguments.checked_settings(
        _OP, sizes, scale, tau, topk_ratio, sink_blocks, sink_q, tail, token_aug, q_offset
    )
    for name, tensor in (("block_len", block_len), ("coarse_gate", coarse_gate)):
        if tensor is not None and keys != queries:
            raise mismatch(_OP, name, "None when k is longer than q", tensor)
    block_len = arguments.checked_block_len(_OP, block_len, keys, where)
    arguments.check_gate(_OP, coarse_gate, q.shape, where)
    bias = _padded_bias(key_bias, batch, keys, block_len, where)
    place = GPU if q.is_cuda else off_gpu(_OP, q)
    if place is None:
        return reference.sol_attention(q, k, v, settings, bias, block_len, coarse_gate).to(q.dtype)

    pipeline = Pipeline(place, q.get_device(), sizes, settings, block_len)
    gate = arguments.packed_gate(coarse_gate, q.dtype)
    out = pipeline.empty(*q.shape, dtype=q.dtype)
    at_once = WORKSPACE_BYTES // (
        pipeline.prepared_bytes() + pipeline.attending_bytes(gate is not None)
    )
    if 0 < batch * heads <= at_once:
        pipeline.attend(pipeline.prepare_whole(q, k, v, bias), out, bias, gate)
    else:
        for items, some in product(even_parts(batch, at_once // heads), even_parts(heads, at_once)):
            part, own = (items, slice(None), some), None if bias is None else bias[items]
            prepared = pipeline.prepare_whole(q[part], k[part], v[part], own)
            pipeline.attend(prepared, out[part], own, None if gate is None else gate[part])
            del prepared  # before the next is allocated
    return out

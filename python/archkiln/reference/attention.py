"""Exact attention on [batch, heads, tokens, channels]."""

import torch
from torch import Tensor

BLOCK = 64
SCORES_AT_ONCE = 2**25


def width_for(head_dim: int) -> int:
    return 64 if head_dim <= 64 else 128 if head_dim <= 128 else 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    rows: Tensor | None = None,
) -> Tensor:
    """In fp32, for all queries or the listed `rows`. A query with no key gets zeros."""
    batch, heads, queries, head_dim = q.shape
    keys, sharing = k.shape[2], heads // k.shape[1]
    scale = head_dim**-0.5 if scale is None else scale
    positions = torch.arange(keys, device=q.device)
    rows = torch.arange(queries, device=q.device) if rows is None else rows
    k, v = (x.float().repeat_interleave(sharing, 1) for x in (k, v))
    k = k - k.mean(2, keepdim=True)
    parts = []
    for part in rows.split(max(1, SCORES_AT_ONCE // max(1, batch * heads * keys))):
        logits = q[:, :, part].float() @ k.mT * scale
        if mask is not None:
            terms = mask.expand(batch, heads, queries, keys)[:, :, part]
            is_bool = mask.dtype is torch.bool
            logits = logits.masked_fill(~terms, -torch.inf) if is_bool else logits + terms
        if is_causal:
            logits = logits.masked_fill(positions > part[:, None], -torch.inf)
        blind = (logits == -torch.inf).all(-1, keepdim=True)
        parts.append(logits.softmax(-1).masked_fill(blind, 0) @ v)
    return torch.cat(parts, 2)

"""Which calls of a library's attention become ours. The others stay with the library."""

import logging
import operator
from functools import cache

import torch
from torch import Tensor

from archkiln.integrations.devices import has_kernels, objection, untraced, warn_once, where_of
from archkiln.ops.int8_attention import int8_attention
from archkiln.ops.tensors import FLOAT_CODES, mismatch
from archkiln.runtime.module import module_of

_OP = "int8_attention"
_LOG = logging.getLogger("archkiln")

# Where we beat torch's SDPA on Hopper, by the tables in docs/benchmarks.md.
SHORTEST = 2048  # queries and keys
_SHORTEST_AT_256 = 3072
_FEWEST_ROWS = 2**16  # queries of all heads; with fewer, an unfilled last wave costs the gain


def is_faster(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    batch, heads, queries, head_dim = q.shape
    shortest, rows = min(queries, k.shape[2]), batch * heads * queries
    if shortest < SHORTEST or rows < _FEWEST_ROWS:
        return False
    if head_dim < 128:  # the gain is small, and a causal model's outliers undo it
        return rows > _FEWEST_ROWS and not is_causal
    return head_dim == 128 or (head_dim == 256 and mask is None and shortest >= _SHORTEST_AT_256)


def check_min_tokens(function: str, min_tokens: int | None) -> None:
    if min_tokens is not None and (type(min_tokens) is not int or min_tokens < 0):
        raise mismatch(function, "min_tokens", "None or an integer from 0", repr(min_tokens))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    min_tokens: int | None,
    lacking: str = "",
) -> Tensor | None:
    """torch's SDPA on [B, H, L, D], or None if the library should make this call itself.

    `lacking` names a feature of the call that we do not have.
    """
    if q.ndim != 4 or k.ndim != 4:
        return None
    if min_tokens is None:
        wanted = is_faster(q, k, mask, is_causal) and _is_gpu(q.device)
    else:
        wanted = min(q.shape[2], k.shape[2]) >= max(min_tokens, 1)
    if not wanted:
        _note_slower_call()
        return None
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    reason = lacking and f"it has no {lacking}"
    reason = reason or _operand_objection(q, k, v, mask)
    reason = reason or _kernel_objection(q.device, operator.index(q.shape[3]))
    if reason:
        _warn_handed_back(reason)
        return None
    return int8_attention(
        q, k, v, scale=scale, attn_mask=mask, is_causal=is_causal, token_major=True
    )


def _operand_objection(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str:
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "it has no backward pass (for inference, use torch.no_grad())"
    if q.dtype not in FLOAT_CODES or not q.dtype == k.dtype == v.dtype:
        return "it needs Q, K and V in one of float32, float16 and bfloat16"
    if k.shape != v.shape or q.shape[0] != k.shape[0]:
        return "it needs one head size and one batch size for Q, K and V"
    return ""


@untraced
def _is_gpu(device: torch.device) -> bool:
    return has_kernels(where_of(device))


@untraced
def _kernel_objection(device: torch.device, head_dim: int) -> str:
    where = where_of(device)
    if device.type == "cpu" and not has_kernels(where):
        return module_of().manifest.objection(_OP, None, {"head_dim": head_dim})
    return objection(_OP, where, head_dim=head_dim)


@untraced
def _warn_handed_back(reason: str) -> None:
    warn_once(f"archkiln leaves some attention calls to the library, because {reason}")


@untraced
def _note_slower_call() -> None:
    _log_once(
        "archkiln leaves the attention calls that it would slow to the library; see min_tokens"
    )


_log_once = cache(_LOG.info)

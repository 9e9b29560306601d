"""The comfy-kitchen calls that never ask its registry.

ComfyUI looks these functions up on the package at each call, so they are replaced there. Each
replacement obeys the registry's switches, and otherwise calls the original.
"""

import os
from collections.abc import Sequence
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from archkiln.integrations.comfy.constraints import NAME
from archkiln.integrations.comfy.selection import selection
from archkiln.integrations.devices import objection, untraced, where_of
from archkiln.ops import int8_attention as dense
from archkiln.ops import sol_chunked

# Unless this is 0, SVDQuant layers call comfy-kitchen's CUDA module directly.
_DIRECT_CUDA = "COMFY_KITCHEN_SVDQUANT_DIRECT_CUDA"
_SOL_HEAD_DIM = 128

_originals: dict[str, Any] = {}
_variables_set: set[str] = set()


def redirect() -> None:
    for function in _REPLACEMENTS:
        # Programs test for a function by its name, so none is added to a version that lacks it.
        if original := getattr(comfy_kitchen, function.__name__, None):
            _originals.setdefault(function.__name__, original)
            setattr(comfy_kitchen, function.__name__, function)
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    all_served = not any(objection("scaled_mm_svdquant_w4a4", gpu) for gpu in gpus)
    if all_served and _DIRECT_CUDA not in os.environ:
        os.environ[_DIRECT_CUDA] = "0"
        _variables_set.add(_DIRECT_CUDA)


def restore() -> None:
    for function in _REPLACEMENTS:
        if vars(comfy_kitchen).get(name := function.__name__) is function:
            setattr(comfy_kitchen, name, _originals[name])
    while _variables_set:
        os.environ.pop(_variables_set.pop(), None)


@untraced
def _serves(op: str, device: Any, head_dim: int | None = None) -> bool:
    priority, _, disabled, preferred = selection()
    if NAME in disabled or (preferred != NAME and (preferred or NAME not in priority)):
        return False
    device = torch.device("cuda" if device is None else device)
    if device.type == "cuda" and device.index is None:
        if not torch.cuda.is_available():
            return False
        device = torch.device("cuda", torch.cuda.current_device())
    return not objection(op, where_of(device), head_dim=head_dim)


def int8_attention_is_available(device: Any = None) -> Any:
    return _serves("int8_attention", device) or _originals["int8_attention_is_available"](device)


def int8_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if _serves("int8_attention", q.device):
        return dense.int8_attention(q, k, v, **options)
    return _originals["int8_attention"](q, k, v, **options)


def prequantize_int8_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if _serves("int8_attention", q.device):
        return dense.prequantize_int8_attention(q, k, v, **options)
    return _originals["prequantize_int8_attention"](q, k, v, **options)


def int8_attention_from_prequantized(quantized: Any) -> Any:
    if isinstance(quantized, dense.PrequantizedInt8Attention):
        return dense.int8_attention_from_prequantized(quantized)
    return _originals["int8_attention_from_prequantized"](quantized)


def sol_attn_is_available(device: Any = None, head_dim: int = _SOL_HEAD_DIM) -> Any:
    size = () if head_dim == _SOL_HEAD_DIM else (head_dim,)  # a parameter only from 0.2.43
    ours = _serves("sol_attn", device, head_dim)
    return ours or _originals["sol_attn_is_available"](device, *size)


def sol_attn_chunked(
    qkv_chunks: Any,
    t: int,
    h: int,
    rope_freqs: Tensor,
    qk_norm_weights: Sequence[Tensor],
    *rest: Any,
    **options: Any,
) -> Any:
    """The choice is made first, since the chunks may come only once."""
    orders = (*rest[_BEFORE_ORDERS:], options.get("order"), options.get("key_order_from"))
    ours = all(order is None for order in orders)
    ours = ours and _serves("sol_attn", rope_freqs.device, len(qk_norm_weights[0].flatten()))
    function: Any = sol_chunked.sol_attn_chunked if ours else _originals["sol_attn_chunked"]
    return function(qkv_chunks, t, h, rope_freqs, qk_norm_weights, *rest, **options)


_BEFORE_ORDERS = 13  # the parameters from kmean to rope_split_half

_REPLACEMENTS: Sequence[Any] = (
    int8_attention_is_available,
    int8_attention,
    prequantize_int8_attention,
    int8_attention_from_prequantized,
    sol_attn_is_available,
    sol_attn_chunked,
)

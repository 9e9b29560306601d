"""INT8 attention for one ComfyUI model, as its `optimized_attention_override`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from archkiln.integrations.attention import attend, check_min_tokens

_KEY = "optimized_attention_override"


def with_attention(model: Any, *, min_tokens: int | None = None) -> Any:
    """A clone of a ModelPatcher that uses INT8 attention wherever that is faster than SDPA.

    With `min_tokens`, it is used for every call with that many queries and keys, on the CPU too.
    The other calls go to the override that the model had, or else to ComfyUI's attention.
    """
    check_min_tokens("with_attention", min_tokens)
    model = model.clone()
    options = model.model_options.setdefault("transformer_options", {})
    options[_KEY] = partial(_override, min_tokens, options.get(_KEY))
    return model


def _override(
    min_tokens: int | None,
    previous: Callable[..., Tensor] | None,
    function: Callable[..., Tensor],
    *arguments: Any,
    **options: Any,
) -> Tensor:
    out = _attention(min_tokens, *arguments, **options)
    if out is not None:
        return out
    if previous is None:
        return function(*arguments, **options)
    return previous(function, *arguments, **options)


def _attention(
    min_tokens: int | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    low_precision_attention: bool = True,
    **_: Any,
) -> Tensor | None:
    if not skip_reshape:
        head_dim = q.shape[-1] // heads
        q, k, v = (x.reshape(len(x), -1, x.shape[-1]) for x in (q, k, v))
        counts = (heads, k.shape[2] // head_dim, k.shape[2] // head_dim)
        q, k, v = (
            x.unflatten(2, (count, -1)).transpose(1, 2)
            for x, count in zip((q, k, v), counts, strict=True)
        )
    if mask is not None and mask.ndim == 3:
        mask = mask.unsqueeze(1)
    exact = attn_precision is torch.float32 or not low_precision_attention
    out = attend(q, k, v, mask, False, scale, min_tokens, "full-precision form" if exact else "")
    return out if out is None or skip_output_reshape else out.transpose(1, 2).flatten(2)

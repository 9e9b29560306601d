"""INT8 attention for diffusers models and pipelines, through their attention processors.

diffusers' list of backends is a closed enum, and older processors (SDXL's, SD3's, CogVideoX's) do
not consult it. All end in torch's SDPA, so each processor is wrapped to have that call taken.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.attention_processor import Attention, MochiAttention
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from archkiln.errors import UnsupportedError
from archkiln.integrations.attention import SHORTEST, attend, check_min_tokens

_LAYERS = (Attention, MochiAttention, AttentionModuleMixin)
_SDPA_NAMES = {"scaled_dot_product_attention", "dispatch_attention_fn"}


def enable(model: Any, *, min_tokens: int | None = None) -> None:
    """Makes a model, or a pipeline's denoisers, use INT8 attention wherever that is faster.

    With `min_tokens`, it is used for every call with that many queries and keys, on the CPU too.
    The other calls go to torch's SDPA, as before.
    """
    check_min_tokens("enable", min_tokens)
    layers = [layer for layer in _layers(model) if _ends_in_sdpa(layer.processor)]
    if not layers:
        raise UnsupportedError(
            f"{type(model).__name__} has no attention processor that calls torch's SDPA. If it has "
            "another attention backend, call reset_attention_backend() first"
        )
    for layer in layers:
        _set_class(layer, _wrapped(_own_class(layer.processor), min_tokens))


def disable(model: Any) -> None:
    """Gives the model the attention that it had before `enable`."""
    for layer in _layers(model):
        if (own := _own_class(layer.processor)) is not type(layer.processor):
            _set_class(layer, own)


def _layers(model: Any) -> Iterator[Any]:
    if isinstance(model, nn.Module):
        roots = [model]
    elif hasattr(model, "components"):
        # A VAE's attention runs once, mostly with one head that is too wide for us.
        parts = model.components.items()
        roots = [p for name, p in parts if isinstance(p, nn.Module) and "vae" not in name]
    else:
        raise TypeError(f"expected a diffusers model or pipeline, not {type(model).__name__}")
    for root in roots:
        for layer in root.modules():
            if isinstance(layer, _LAYERS) and getattr(layer, "processor", None) is not None:
                yield layer


def _ends_in_sdpa(processor: Any) -> bool:
    if hasattr(processor, "_attention_backend"):
        return "native" in (
            processor._attention_backend or _AttentionBackendRegistry._active_backend
        )
    calls = (vars(kind).get("__call__") for kind in type(processor).__mro__)
    return any(
        _SDPA_NAMES.intersection(inspect.unwrap(call).__code__.co_names)
        for call in calls
        if inspect.isfunction(call)
    )


def _own_class(processor: Any) -> type:
    return getattr(processor, "_archkiln_wraps", type(processor))


def _set_class(layer: Any, kind: type) -> None:
    """On a copy, since other models may share the processor. The copy shares any weights."""
    processor = copy.copy(layer.processor)
    processor.__class__ = kind
    layer.processor = processor


@cache
def _wrapped(own: type, min_tokens: int | None) -> type:
    """A subclass, since diffusers goes by a processor's type, attributes and signature."""
    call: Callable[..., Any] = own.__call__
    fewest = SHORTEST if min_tokens is None else min_tokens

    @wraps(call)
    def call_with_int8(self: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
        # The mode slows every torch call under it, which a short sequence would notice.
        if _most_tokens(*arguments, *options.values()) < fewest:
            return call(self, layer, *arguments, **options)
        with _TakeSdpa(min_tokens):
            return call(self, layer, *arguments, **options)

    return type(own.__name__, (own,), {"__call__": call_with_int8, "_archkiln_wraps": own})


def _most_tokens(*inputs: Any) -> float:
    """A bound on the queries: joint attention joins the [B, L, C] inputs end to end."""
    if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].ndim != 3:
        return math.inf
    return sum(x.shape[1] for x in inputs if isinstance(x, Tensor) and x.ndim == 3)


class _TakeSdpa(TorchFunctionMode):
    def __init__(self, min_tokens: int | None) -> None:
        super().__init__()
        self.min_tokens = min_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # torch.compile cannot trace the method under a mode
            return torch.unflatten(*args, **kwargs)
        out = self._attend(*args, **kwargs) if func is scaled_dot_product_attention else None
        return func(*args, **kwargs) if out is None else out

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        lacking = "dropout" if dropout_p else ""
        return attend(query, key, value, attn_mask, is_causal, scale, self.min_tokens, lacking)

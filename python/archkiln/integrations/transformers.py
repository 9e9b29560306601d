"""INT8 attention for transformers models, through AttentionInterface."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from archkiln.errors import UnsupportedError
from archkiln.integrations.attention import attend, check_min_tokens

_NAME = "archkiln"
_BEFORE = "_archkiln_attention_before"  # on the model, since a config's attributes get saved

# SDPA lacks these too, so there is nothing to hand such a call to.
_REFUSED = {
    "softcap": "softcap",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "block_indices": "block-sparse form",
}
_ASKS_FOR_SDPA = re.compile(r"_attn_implementation (==|!=|in|not in) [^:\n]*\"sdpa\"")


def enable(model: Any, *, min_tokens: int | None = None) -> None:
    """Makes a model, or a pipeline's model, use INT8 attention wherever that is faster than SDPA.

    With `min_tokens`, it is used for every call with that many queries and keys, on the CPU too.
    The other calls go to transformers' SDPA.
    """
    check_min_tokens("enable", min_tokens)
    model = _model_of(model)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and (reason := _objection(part)):
            raise UnsupportedError(f"{type(part).__name__} cannot use archkiln: {reason}")
    name = _NAME if min_tokens is None else f"{_NAME}_from_{min_tokens}"
    AttentionInterface.register(name, partial(_attention, min_tokens))
    AttentionMaskInterface.register(name, sdpa_mask)
    before = [(config, config._attn_implementation) for config in _configs(model)]
    model.set_attn_implementation(name)
    vars(model).setdefault(_BEFORE, before)


def disable(model: Any) -> None:
    """Gives the model the attention that it had before `enable`."""
    for part in _model_of(model).modules():
        for config, name in vars(part).pop(_BEFORE, ()):
            if _is_ours(config._attn_implementation) and not _is_ours(name):
                config._attn_implementation_internal = name  # the public setter recurses


def _is_ours(name: str | None) -> bool:
    return (name or "").startswith(_NAME)


def _model_of(wrapper: Any) -> Any:
    """Looks inside pipelines, torch.compile's wrappers and adapters."""
    module = wrapper if isinstance(wrapper, nn.Module) else getattr(wrapper, "model", None)
    for part in module.modules() if isinstance(module, nn.Module) else ():
        if isinstance(part, PreTrainedModel):
            return part
    raise TypeError(f"expected a transformers model or pipeline, not {type(wrapper).__name__}")


def _configs(model: Any) -> Iterator[Any]:
    pending = [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
    while pending:
        config = pending.pop()
        yield config
        pending += filter(None, (getattr(config, key) for key in config.sub_configs))


def _objection(model: Any) -> str:
    if not model._can_set_attn_implementation():
        return "it does not take its attention from AttentionInterface"
    if not model._supports_sdpa:
        return "it needs more of attention than SDPA has, such as softcap or sinks"
    if model.config.output_attentions:
        return "its config asks for output_attentions"
    # transformers judges a model by its source too. Under another name these would mask wrongly.
    if _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[type(model).__module__])):
        return 'its masking depends on the implementation being called "sdpa"'
    return ""


def _attention(
    min_tokens: int | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Any:
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            raise UnsupportedError(f"archkiln's attention has no {feature}; use eager attention")
    if options.get("output_attentions"):
        raise UnsupportedError("archkiln cannot give output_attentions; use eager attention")

    # sdpa_mask leaves the mask out only if one query sees all keys, or query i the keys up to i.
    causal, k, v = False, key, value
    if attention_mask is None and query.shape[2] > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if causal:  # a static cache has empty places beyond the queries
        k, v = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    lacking = "dropout" if dropout else ""
    if options.get("position_bias") is not None:
        lacking = "position bias"
    out = attend(query, k, v, attention_mask, causal, scaling, min_tokens, lacking)
    if out is not None:
        return out.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(
        module, query, key, value, attention_mask,
        dropout=dropout, scaling=scaling, is_causal=is_causal, **options,
    )  # fmt: skip

"""Tells which rows of a layer's input are padding, from the masks that the model is called with."""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# transformers' and diffusers' names for the masks [batch, tokens] of a model and of its context.
_OWN, _DECODER = "attention_mask", "decoder_attention_mask"
_CONTEXT = ("encoder_attention_mask", "encoder_hidden_states_mask")


@dataclass
class _Masks:
    """Of one call of a model or submodel. A real token is true."""

    own: Tensor | None
    of_context: Tensor | None
    context: Any


class Padding:
    """Follows the calls inside a model until `undo` is closed."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self._calls: list[_Masks | None] = [None]
        for module in model.modules():
            forward = inspect.getattr_static(type(module), "forward")
            if not inspect.isfunction(forward):
                continue
            names = list(inspect.signature(forward).parameters)[1:]
            if module is model or {_OWN, *_CONTEXT}.intersection(names):
                enter = partial(self._enter, names)
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(self._leave))

    def real_rows(self, x: Tensor) -> Tensor:
        """As [rows, K]. Rows that match no mask, such as an image's, all count."""
        rows = x.reshape(-1, x.shape[-1])
        if (call := self._calls[-1]) is None:
            return rows
        # Cross-attention may have as many keys as queries, so its input is known by its values.
        of_context = (
            isinstance(call.context, Tensor)
            and call.context.shape == x.shape
            and torch.equal(call.context.to(x), x)
        )
        for mask in (None if of_context else call.own, call.of_context):
            if mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),)):
                return rows[mask.flatten().to(x.device)]
        return rows

    def _enter(
        self, names: list[str], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        given = dict(zip(names, args, strict=False)) | kwargs
        # In an encoder-decoder, what lies outside both halves sees the decoder's tokens.
        side = "decoder_" if _DECODER in names else ""
        own = _mask(given.get(side + _OWN))
        of_context = next(
            (m for name in _CONTEXT if (m := _mask(given.get(name))) is not None), None
        )
        inputs = (given.get(side + name) for name in ("input_ids", "inputs_embeds"))
        tokens = next((t for t in inputs if isinstance(t, Tensor) and t.dim() > 1), None)
        if tokens is not None:
            # While generating, the mask also covers the tokens that are already in the cache.
            all_real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
            own = all_real if own is None else own[:, -tokens.shape[1] :]
        elif self._calls[-1] is not None or (own is None and of_context is None):
            # A block is given masks that the model has reshaped for its attention.
            self._calls.append(self._calls[-1])
            return
        self._calls.append(_Masks(own, of_context, given.get("encoder_hidden_states")))

    def _leave(self, *_: Any) -> None:
        self._calls.pop()


def _mask(value: Any) -> Tensor | None:
    """One with negative numbers is added to the logits, and says nothing about padding."""
    is_mask = isinstance(value, Tensor) and value.dim() == 2 and not (value < 0).any()
    return value != 0 if is_mask else None

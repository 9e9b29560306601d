"""What the quantized layers share: which inputs they take, and how their state is kept."""

import json
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn, strided
from torch._C import _is_any_autocast_enabled

from archkiln.errors import UnsupportedError
from archkiln.ops.tensors import FLOAT_CODES, mismatch

_SETTINGS_KEY = "comfy_quant"
_LONGEST_SETTINGS = 512  # bytes, which also bounds how deep the JSON can nest


def accepted(layer: nn.Module, x: Tensor | None) -> Tensor:
    """The input as nn.Linear would multiply it: under autocast, in autocast's type."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{type(layer).__name__}: x should be a tensor, but is {type(x).__name__}")
    if x.is_nested or x.layout is not strided:
        raise UnsupportedError(
            f"{type(layer).__name__}: the kernels read dense rows, but x is "
            + ("nested; pass x.values()" if x.is_nested else f"{x.layout}; pass x.to_dense()")
        )
    if _is_any_autocast_enabled() and x.dtype in FLOAT_CODES and not x.is_meta:
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


class QuantizedLinear(nn.Module):
    """The base of every quantized layer.

    Each `forward` also takes its tensor as `input`, which is nn.Linear's name for it.
    """

    in_features: int
    out_features: int

    _codes: ClassVar[str] = "weight"  # the key of the integer tensor
    _format: ClassVar[str]
    # The attributes that decide the result, each with its name in the JSON and its default.
    _settings: ClassVar[dict[str, tuple[str, Any]]] = {}

    @property
    def comfy_quant(self) -> Tensor:
        """The settings as ComfyUI stores them: JSON in bytes, which safetensors can hold."""
        stored = {"format": self._format}
        for attribute, (key, default) in self._settings.items():
            if (value := type(default)(getattr(self, attribute) or default)) != default:
                stored[key] = value
        return torch.tensor(list(json.dumps(stored).encode()), dtype=torch.uint8, device="cpu")

    @comfy_quant.setter
    def comfy_quant(self, stored: Tensor) -> None:
        """torch.func.functional_call puts each key of a state_dict in by assignment."""
        vars(self).update(self._read_settings(_SETTINGS_KEY, stored))

    def _check_settings(self, **settings: Any) -> None:
        """Raises if they do not suit this layer's tensors."""

    def _read_settings(self, name: str, stored: Tensor) -> dict[str, Any]:
        layer, found = type(self).__name__, None
        if stored.numel() <= _LONGEST_SETTINGS:
            with suppress(ValueError, TypeError):
                found = json.loads(bytes(stored.byte().tolist()))
        if not isinstance(found, dict):
            raise mismatch(layer, name, "a short JSON object in bytes", stored)
        if (format := found.pop("format", None)) != self._format:
            raise mismatch(layer, f"the format in {name}", self._format, format)
        settings = {}
        for attribute, (key, default) in self._settings.items():
            settings[attribute] = value = found.pop(key, default)
            if type(value) is not type(default):
                raise mismatch(layer, f"{key} in {name}", type(default).__name__, repr(value))
        if found:
            raise ValueError(f"{layer}: {name} has the unknown setting {min(found)!r}")
        self._check_settings(**settings)
        return settings

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._settings:
            destination[prefix + _SETTINGS_KEY] = self.comfy_quant

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """`state_dict` is torch's own copy. One without settings leaves the layer's as they are."""
        codes = state_dict.get(prefix + self._codes)
        if isinstance(codes, Tensor) and codes.dtype not in (torch.int8, torch.uint8):
            # torch would round a float layer's weight to integers, and say nothing.
            raise mismatch(type(self).__name__, prefix + self._codes, "codes in bytes", codes)
        key, settings = prefix + _SETTINGS_KEY, {}
        if self._settings and key in state_dict and not (stored := state_dict.pop(key)).is_meta:
            settings = self._read_settings(key, stored)
        errors: list[str] = rest[-1]
        earlier = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if len(errors) == earlier:
            vars(self).update(settings)

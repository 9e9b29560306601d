"""Chooses each layer's format, and turns a model into the tensors of a file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from archkiln.checkpoints.documents import Document
from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.formats import comfyui, compressed_tensors, gptq, nunchaku
from archkiln.checkpoints.planning import shape_of
from archkiln.checkpoints.stored import Quantized
from archkiln.checkpoints.wrappers import Offloaded
from archkiln.names import suggest
from archkiln.nn import SVDQuantLinear, W4A16Linear
from archkiln.nn.swapping import is_linear

_OBSTACLES = {
    compressed_tensors.NAME: compressed_tensors.obstacle,
    comfyui.NAME: comfyui.obstacle,
    gptq.NAME: gptq.obstacle,
}


class Packing:
    """Each layer's format, and the quantization config that goes with them."""

    def __init__(self, model: nn.Module, w4a16_format: str | None) -> None:
        self._model, self._offloaded = model, Offloaded(model)
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                self._offloaded.check(key)
        modules = dict(model.named_modules())
        layers = {
            name: self._offloaded.layer(name, module, codes=False)
            for name, module in modules.items()
            if isinstance(module, Quantized)
        }

        def rows_of(name: str) -> int | None:
            return (shape_of(modules.get(name)) or [None])[0]

        held = {
            name: layer
            for name, layer in layers.items()
            if isinstance(layer, SVDQuantLinear) and nunchaku.holds(name, layer, rows_of)
        }
        w4a16 = {name: layer for name, layer in layers.items() if isinstance(layer, W4A16Linear)}
        chosen = _w4a16_format(w4a16, w4a16_format, mixed=len(w4a16) < len(layers))
        self.formats = (
            dict.fromkeys(layers, comfyui.NAME)
            | dict.fromkeys(held, nunchaku.NAME)
            | dict.fromkeys(w4a16, chosen)
        )
        self.config: Document = nunchaku.config_of(list(held.values())) if held else {}
        floats = [name for name, module in modules.items() if is_linear(module)]
        if w4a16 and chosen == compressed_tensors.NAME:
            self.config |= compressed_tensors.config_of(w4a16, floats)
        elif w4a16 and chosen == gptq.NAME:
            self.config |= gptq.config_of(w4a16, floats)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Copies on the host, made on demand. What is tied comes once, under its first name."""
        seen, modules = set(), dict(self._model.named_modules(remove_duplicate=False))
        for key, tensor in self._model.state_dict(keep_vars=True).items():
            name = key.rpartition(".")[0]
            owner = modules.get(name)
            shared = owner if isinstance(owner, Quantized) else tensor
            if id(shared) in seen:
                continue
            seen.add(id(shared))
            if isinstance(owner, Quantized):
                parts = self._packed(name, self._offloaded.layer(name, owner))
            elif isinstance(tensor, Tensor) and type(tensor.detach()) is Tensor:
                parts = {key: self._offloaded.tensor(key, tensor)}
            else:
                raise CheckpointError(
                    f"save: {key} is {type(tensor).__name__}, and not a plain tensor"
                )
            for part, value in parts.items():
                value = value.detach()
                yield part, value.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _packed(self, name: str, layer: Quantized) -> dict[str, Tensor]:
        packers: dict[str, Callable[[Any], dict[str, Tensor]]] = {
            comfyui.NAME: comfyui.pack,
            compressed_tensors.NAME: compressed_tensors.pack,
            gptq.NAME: partial(gptq.pack, config=self.config),
            nunchaku.NAME: nunchaku.pack,
        }
        parts = {} if layer.bias is None else {"bias": layer.bias.flatten()}
        parts |= packers[self.formats[name]](layer)
        return {f"{name}.{part}": value for part, value in parts.items()}


def _w4a16_format(layers: dict[str, W4A16Linear], asked: str | None, mixed: bool) -> str:
    if asked is not None and asked not in _OBSTACLES:
        raise ValueError(f"save: unknown w4a16_format {asked!r}. {suggest(asked, _OBSTACLES)}")
    # Only ComfyUI's format lets each layer say what it is.
    order = [comfyui.NAME, gptq.NAME] if mixed else list(_OBSTACLES)
    refusals = []
    for format in [asked] if asked else order:
        reasons = ((name, _OBSTACLES[format](layer)) for name, layer in layers.items())
        refusal = next((f"{format} cannot hold {name}: {why}" for name, why in reasons if why), "")
        if not refusal:
            return format
        refusals.append(refusal)
    raise CheckpointError(f"save: {'; '.join(refusals)}")

"""Tensors that a model computes when it is built, and that a meta model therefore lacks."""

import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def unsaved_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Non-persistent buffers, such as a rotary embedding's inv_freq, and plain attributes."""
    buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in (buffers | vars(module)).items():
        if isinstance(value, Tensor):
            yield name, value


def recomputed(modules: dict[str, nn.Module], keys: list[str]) -> dict[str, Tensor]:
    """Those of `keys` that lie in a transformers or diffusers model, from a weightless twin."""
    found: dict[str, Tensor] = {}
    for name, module in modules.items():
        start = f"{name}." if name else ""
        inside = [key for key in keys if key.startswith(start) and key not in found]
        if not inside or (twin := twin_of(module)) is None:
            continue
        for owner, part in twin.named_modules(prefix=name, remove_duplicate=False):
            for attribute, tensor in unsaved_tensors(part):
                if (key := f"{owner}.{attribute}".lstrip(".")) in inside and not tensor.is_meta:
                    found[key] = tensor
    return found


def twin_of(module: Any) -> nn.Module | None:
    kind, thread = type(module), threading.get_ident()
    from_transformers = hasattr(kind, "_from_config")
    if not (from_transformers or hasattr(kind, "from_config")) or not hasattr(module, "config"):
        return None

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        register_module_parameter_registration_hook(to_meta),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        config = copy.deepcopy(module.config)
        twin: nn.Module = (
            kind._from_config(config, dtype=module.dtype)
            if from_transformers
            else kind.from_config(config)
        )
    return twin

"""Which layers of a model can be swapped for quantized ones, and how."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
from torch import nn

from archkiln.nn.offloading import device_hook, is_offloaded, place_like
from archkiln.nn.weight_reads import reads_weight
from archkiln.runtime.module import module_of
from archkiln.runtime.support import Support, supports

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


@lru_cache(maxsize=256)  # a model has many layers and few shapes
def supported_on(device: torch.device, op: str, **case: Any) -> Support:
    """A layer that is not on a GPU yet must suit one of the targets in this build."""
    if device.type == "cuda":
        return supports(op, device=device, **case)
    answers = (
        supports(op, target=target["name"], **case) for target in module_of().manifest.targets
    )
    first = next(answers)
    return first or next(filter(None, answers), first)


def group_sizes(op: str) -> list[int]:
    """The sizes in the op's file, largest first, without those that stand for no grouping."""
    sizes = module_of().manifest.data["functions"][op]["arguments"]["group_size"].values()
    return sorted((size for size in sizes if size > 1), reverse=True)


def is_transposed(module: nn.Module) -> bool:
    """transformers' Conv1D, as in GPT-2, is a linear layer with a weight of [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def weight_of(module: Any) -> torch.Tensor:
    """As [N, K]."""
    weight: torch.Tensor = module.weight.detach()
    return weight.T if is_transposed(module) else weight


def names_kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """The parameters that transformers or diffusers leave in float32 in a model of this type."""
    kept = set()
    for prefix, module in model.named_modules():
        parts = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if hasattr(module, "_keep_in_fp32_modules_strict"):
            # transformers searches for globs, and has one list for float16 alone.
            globs = parts if dtype is torch.float16 else []
            globs += module._keep_in_fp32_modules_strict or ()
            pattern = "|".join(globs).replace("*", ".*")
        else:
            pattern = "|".join(rf"(^|\.){re.escape(part)}(\.|$)" for part in parts)
        for key, _ in module.named_parameters(remove_duplicate=False) if pattern else ():
            if re.search(pattern, key):
                kept.add(f"{prefix}.{key}".lstrip("."))
    return kept


class Layers:
    """A model's modules by name, as they were when this was made."""

    def __init__(self, model: nn.Module, linear_types: Iterable[type] = ()) -> None:
        if is_linear(model):
            raise ValueError(
                "the model is itself a linear layer, which cannot be swapped in place; "
                "wrap it in torch.nn.Sequential"
            )
        self.model, self.linear_types = model, tuple(linear_types)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        names = defaultdict(list)
        for name, module in self.modules.items():
            names[id(module)].append(name)
        self.aliases = {name: names[id(module)] for name, module in self.modules.items()}
        halves = {torch.float16, torch.bfloat16} & {tensor.dtype for tensor in model.parameters()}
        self._kept = {key for dtype in halves for key in names_kept_in_fp32(model, dtype)}

    def obstacle(self, name: str) -> str:
        """Why swapping this layer would change or break what the model computes, or ""."""
        module = self.modules[name]
        kind = type(module)
        if not is_linear(module):
            return f"it is not a linear layer, but {kind.__name__}"
        forward = module.forward
        if device_hook(module):
            forward = getattr(forward, "__wrapped__", None)
        if "forward" in vars(module) and forward != MethodType(kind.forward, module):
            return "its forward has been replaced"
        if type(module._parameters.get("weight")) is not nn.Parameter:
            return "its weight is not a plain parameter"
        plain = kind.forward is nn.Linear.forward or is_transposed(module)
        if not plain and not isinstance(module, self.linear_types):
            return f"{kind.__name__} has its own forward; name it in linear_types to swap it anyway"
        if extra := sorted(module.state_dict().keys() - {"weight", "bias"}):
            return f"it also holds {extra[0]}"
        for alias in self.aliases[name]:
            if f"{alias}.weight" in self._kept and module.weight.dtype is torch.float32:
                return "the model keeps it in float32"
            path = tuple(alias.split("."))
            for depth in range(len(path)):
                parent = self.modules[".".join(path[:depth])]
                owner: type = type(parent)
                if is_offloaded(parent) and device_hook(parent).place_submodules:
                    return f"it is offloaded as a part of {owner.__name__}"
                if reads_weight(owner, path[depth:]):
                    return f"{owner.__name__} reads its weight directly"
        return ""

    def swap(self, name: str, new: nn.Module) -> None:
        """Under each of its names. Forward hooks stay, and so their handles still remove them."""
        old = self.modules[name]
        new.train(old.training)
        place_like(old, new)
        for table in _HOOK_TABLES:
            setattr(new, table, getattr(old, table))
        for alias in self.aliases[name]:
            parent, _, attribute = alias.rpartition(".")
            setattr(self.modules[parent], attribute, new)
            self.modules[alias] = new

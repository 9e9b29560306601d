"""Keeps a model from running while it holds parts of two checkpoints."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from archkiln.checkpoints.errors import CheckpointError

_HOOK = -1  # torch numbers its hooks from 0


def mark(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        module._forward_pre_hooks[_HOOK] = _refuse


def clear(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        module._forward_pre_hooks.pop(_HOOK, None)


def check(model: nn.Module) -> None:
    if any(_HOOK in module._forward_pre_hooks for module in model.modules()):
        _refuse()


def _refuse(*_: Any) -> None:
    raise CheckpointError("a load was interrupted, so the model is partly loaded; load it again")

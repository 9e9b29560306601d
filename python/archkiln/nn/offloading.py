"""Layers that accelerate has placed or offloaded, as a `device_map` does.

accelerate is imported only for a layer that has its hook.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch import nn


def device_hook(module: nn.Module) -> Any:
    """The hook that brings the module's inputs, and perhaps its weights, to a device; or None."""
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def is_offloaded(module: nn.Module) -> bool:
    return bool((hook := device_hook(module)) and hook.offload)


def onloaded(layer: nn.Module) -> AbstractContextManager[Any]:
    """Inside the block, the layer's tensors are where it runs."""
    if not is_offloaded(layer):
        return nullcontext()
    from accelerate.utils import align_module_device

    return cast(AbstractContextManager[Any], align_module_device(layer))


def place_like(old: nn.Module, new: nn.Module) -> None:
    """The new layer runs where the old one did. If that was offloaded, it waits on the host."""
    if (hook := device_hook(old)) is None or device_hook(new) is not None:
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(
        new,
        AlignDevicesHook(
            hook.execution_device,
            hook.offload,
            hook.io_same_device,
            weights_map=new.cpu().state_dict() if hook.offload else None,
            offload_buffers=True,
            place_submodules=True,
            skip_keys=hook.skip_keys,
        ),
    )

"""Loads into the memory that a quantized model has, which a captured graph may be reading."""

import torch
from torch import Tensor, nn

from archkiln.checkpoints.planning import Plan
from archkiln.checkpoints.stored import Quantized


def suits(model: nn.Module) -> bool:
    """Layers that share a tensor may have different ones in the file."""
    addresses = [
        tensor.data_ptr()
        for layer in model.modules()
        if isinstance(layer, Quantized)
        for tensor in (*layer.parameters(), *layer.buffers())
        if tensor.numel()
    ]
    return 0 < len(addresses) == len(set(addresses))


def refill(plan: Plan, name: str, new: nn.Module | Tensor) -> bool:
    """Writes over the layer or tensor, if it has the form of the new one."""
    if isinstance(new, Tensor):
        old = getattr(*plan.slot(name), None)
        is_whole = all(plan.tensor(key) is old for key in plan.ties.get(name, []))
        if old is None or not is_whole or name in plan.untied or _form(old) != _form(new):
            return False
        with torch.inference_mode(old.is_inference()), torch.no_grad():
            old.copy_(new)
        return True
    layer = plan.layers.modules[name]
    if type(layer) is not type(new) or getattr(layer, "lora_ranks", None):
        return False
    before, after = layer.state_dict(), new.state_dict()
    if {k: _form(t) for k, t in before.items()} != {k: _form(t) for k, t in after.items()}:
        return False
    with torch.inference_mode(next(layer.parameters()).is_inference()), torch.no_grad():
        layer.load_state_dict(after)
    return True


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.is_contiguous(), tensor.dtype, tensor.device

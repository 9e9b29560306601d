"""The plain model inside whatever compiles, distributes or offloads it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

# torch.compile's and activation checkpointing's names for what they wrap.
_INNER = ("_orig_mod", "_checkpoint_wrapped_module")
_Module = TypeVar("_Module", bound=nn.Module)


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Wrappers at any depth step aside for the block."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model should be a torch.nn.Module, but is {type(model).__name__}. "
            "Each model of a pipeline has a checkpoint of its own."
        )
    with ExitStack() as restore:
        yield _unwrap(model, restore)


def without_wrappers(name: str) -> str:
    """For a file that holds the state of a model with wrapped parts."""
    return ".".join(part for part in name.split(".") if part not in (*_INNER, "module"))


def _unwrap(module: nn.Module, restore: ExitStack) -> nn.Module:
    children = (core := _core(module))._modules
    for name, child in children.items():
        if child is not None and (inner := _unwrap(child, restore)) is not child:
            restore.callback(_rewrap, children, name, child)
            children[name] = inner
    return core


def _core(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if parallel else _INNER:
        if (inner := module._modules.get(name)) is not None:
            return _core(inner)
    return module


def _rewrap(children: dict[str, Any], name: str, wrapper: nn.Module) -> None:
    if children[name] is _core(wrapper):  # else it was swapped for a quantized layer
        children[name] = wrapper


class Offloaded:
    """The values of the tensors that accelerate has left on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self._stores: dict[str, tuple[Any, str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            _refuse_placeholders(name, module)
            hook = vars(module).get("_hf_hook")
            for part in getattr(hook, "hooks", [hook]):
                if getattr(part, "offload", False):
                    deep = part.place_submodules
                    for tensors in (module.named_parameters, module.named_buffers):
                        for key, _ in tensors(recurse=deep, remove_duplicate=False):
                            self._stores[f"{name}.{key}".lstrip(".")] = part.weights_map, key

    def tensor(self, key: str, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        self.check(key)
        store, name = self._stores[key]
        value: Tensor = store[name].to(tensor.dtype)
        return value

    def check(self, key: str) -> None:
        if key not in self._stores:
            raise ValueError(f"save: {key} is on the meta device, so it has no values to write")

    def layer(self, name: str, layer: _Module, codes: bool = True) -> _Module:
        """A stand-in that has the layer's values, or all but its large parameters."""
        twin = copy.copy(layer)
        for table in ("_buffers", "_parameters") if codes else ("_buffers",):
            vars(twin)[table] = {
                key: None if tensor is None else self.tensor(f"{name}.{key}", tensor)
                for key, tensor in vars(layer)[table].items()
            }
        return twin


def _refuse_placeholders(name: str, module: nn.Module) -> None:
    """diffusers leaves uninitialized memory in the place of what it has put on disk."""
    for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
        if getattr(getattr(hook, "group", None), "offload_to_disk_path", None):
            raise ValueError(
                f"save: diffusers has offloaded {name or 'the model'} to disk, so it has no "
                "values to write; save before enabling that"
            )

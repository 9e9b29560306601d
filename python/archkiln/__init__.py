"""Quantized inference kernels for NVIDIA and AMD GPUs, and the compiler that builds them.

Names load on first use, so that importing needs neither torch, the extension nor a GPU.
"""

import ast
from functools import cache
from importlib import import_module
from pkgutil import get_data
from typing import TYPE_CHECKING, Any

from archkiln.errors import ArchkilnError, DriverError, ImageError, UnsupportedError
from archkiln.runtime.extension import guard_extension as _guard_extension

if TYPE_CHECKING:
    from archkiln.public import *  # noqa: F403

__all__ = ["ArchkilnError", "DriverError", "ImageError", "UnsupportedError"]

_SUBMODULES = ("checkpoints", "emulator", "integrations", "launch", "nn", "ops", "reference")
# Python locks a submodule before its package, and these packages import their submodules. So two
# threads that entered one by different submodules would deadlock, and each is imported first.
_BUILT_ON = {"nn": ["ops"], "checkpoints": ["ops", "nn"]}

_guard_extension(__name__, __path__)  # noqa: F405


@cache
def _homes() -> dict[str, str]:
    """The module of each public name."""
    stub = ast.parse(get_data(__name__, "public.pyi") or b"")
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _homes() and name not in _SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _homes().get(name, f"{__name__}.{name}")
    package = home.split(".")[1]
    try:
        for first in (*_BUILT_ON.get(package, ()), package):
            import_module(f"{__name__}.{first}")
        module = import_module(home)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"archkiln.{name} needs torch: install it, or archkiln's [torch] extra"
        raise ModuleNotFoundError(message, name="torch") from None
    globals()[name] = getattr(module, name) if name in _homes() else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_homes(), *_SUBMODULES})

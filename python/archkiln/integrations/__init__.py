"""archkiln inside other libraries. Each module imports its library, and loads on first use."""

from importlib import import_module
from typing import Any

_MODULES = ("comfy", "diffusers", "transformers")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("archkiln.ops")  # entering it by a submodule can deadlock with another thread
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})

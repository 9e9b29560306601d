"""The places where tests run kernels."""

from contextlib import nullcontext

import pytest

from archkiln.checks import machine
from archkiln.checks.machine import DTYPES, Machine, gpu_target
from archkiln.runtime.module import module_of

__all__ = ["DTYPES", "EMULATED", "MANIFEST", "Machine", "gpu_target", "open_machine"]

MANIFEST = module_of().manifest
EMULATED = [target["name"] for target in MANIFEST.targets if target["backend"] == "hip"]


def open_machine(name):
    """`name` may also be "cpu", for the reference."""
    if name == "cpu":
        return nullcontext(Machine("cpu", "cpu"))
    if name == "gpu" and gpu_target() is None:
        pytest.skip("needs a GPU, and torch sees none")
    return machine.open_machine(name)

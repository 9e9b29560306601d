"""The places where kernels are checked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.runtime.module import module_of

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@dataclass
class Machine:
    target: str
    device: str
    emulator: Any = None

    @property
    def takes_large_cases(self) -> bool:
        """Not the emulator, and not a GPU under a sanitizer."""
        return self.device == "cuda" and not os.environ.get("ARCHKILN_TEST_SMALL")

    def randn(self, *shape: Any, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(*shape, device=self.device).to(dtype)

    def codes(self, *shape: int) -> Tensor:
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=self.device)

    def schedules(self, kernel: str) -> list[str]:
        instances = module_of().manifest.instances(self.target)
        return list(dict.fromkeys(i["schedule"] for i in instances if i["kernel"] == kernel))

    @contextmanager
    def launches(self) -> Iterator[set[str]]:
        """The names of the instances that ran inside the block."""
        if self.emulator is None:
            with module_of().recording(torch.cuda.current_device()) as names:
                yield names
        else:
            names, before = set(), len(self.emulator.launches)
            yield names
            names.update(launch.name for launch in self.emulator.launches[before:])


def gpu_target() -> str | None:
    if torch.cuda.is_available():
        return str(module_of().open(torch.cuda.current_device()).target["name"])
    return None


@contextmanager
def open_machine(name: str) -> Iterator[Machine]:
    """`name` is "gpu", or a target to emulate."""
    if name != "gpu":
        with ak.emulator.device(name) as emulator:
            yield Machine(emulator.target, "cpu", emulator)
        return
    if (target := gpu_target()) is None:
        raise ak.UnsupportedError(f"this needs a GPU, and torch {torch.__version__} sees none")
    # What a kernel leaves unwritten should show as NaN, and not as an earlier result.
    for size in (2**19, 2**19, 2**24):
        torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")
    yield Machine(target, "cuda")
    torch.cuda.synchronize()

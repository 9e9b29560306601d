"""A quantized layer as a file holds it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.files import FLOATS, Files, Header
from archkiln.errors import UnsupportedError
from archkiln.nn import Int8Linear, SVDQuantLinear, W4A16Linear
from archkiln.nn.w4a16_linear import input_dtype

Quantized = Int8Linear | SVDQuantLinear | W4A16Linear
Device = torch.device | str | int
Fetch = Callable[[str], Tensor]


class Entry:
    """The tensors under one layer's name. A format claims those that it knows, by their headers."""

    def __init__(self, files: Files, name: str, parts: list[str]) -> None:
        self.files, self.name = files, name
        self.headers = {part: files.headers[f"{name}.{part}"] for part in parts}
        self.file = self.headers[parts[0]].file
        self.unclaimed = set(parts)

    def __contains__(self, part: str) -> bool:
        return part in self.headers

    def error(self, cause: object) -> CheckpointError:
        return CheckpointError(f"{self.file}: layer {self.name}: {cause}")

    def lacking(self, format: object) -> CheckpointError:
        return self.error(f"its format is {format!s:.400}, which archkiln has no kernel for")

    def header(self, part: str) -> Header:
        if part not in self:
            raise self.error(f"{part} is missing; it has {listed([*self.headers], 8)}")
        return self.headers[part]

    def spelling(self, *parts: str) -> str:
        """Whichever of a tensor's names the file uses."""
        return next((part for part in parts if part in self), parts[0])

    def claim(
        self, part: str, *sizes: int | str, types: tuple[str, ...] = FLOATS
    ) -> tuple[int, ...]:
        """Checks a tensor, and returns its shape. A name in `sizes` stands for any size."""
        header = self.header(part)
        fits = len(sizes) == len(header.shape) and all(
            isinstance(size, str) or size == found
            for size, found in zip(sizes, header.shape, strict=True)
        )
        if not fits or header.dtype not in types:
            kind = "floats" if types is FLOATS else " or ".join(types)
            wanted = f"{kind} [{', '.join(map(str, sizes))}]"
            raise CheckpointError(
                f"{header.file}: layer {self.name}: {part} should be {wanted}, but is {header}"
            )
        self.unclaimed.discard(part)
        return header.shape

    def read(self, part: str) -> Tensor:
        return self.files.read(f"{self.name}.{part}")


@dataclass
class StoredLayer:
    """What the headers say of a layer. `load()` reads it."""

    entry: Entry = field(repr=False)
    format: str
    scheme: str  # "int8", "svdquant" or "w4a16"
    out_features: int
    in_features: int
    settings: dict[str, Any]  # the op's other arguments, as supports() takes them
    build: Callable[[Fetch], Quantized] = field(repr=False)

    def __post_init__(self) -> None:
        if "bias" in self.entry:
            self.entry.claim("bias", self.out_features)
        if unknown := sorted(self.entry.unclaimed):
            raise self.entry.error(f"{listed(unknown)} has no meaning in {self.format}")
        if not self.out_features or not self.in_features:
            raise self.entry.error("it is empty")

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def file(self) -> Path:
        return self.entry.file

    def load(self, device: Device = "cpu", dtype: torch.dtype | None = None) -> Quantized:
        """The layer as a module, for inputs of `dtype`. By default its floats keep their type."""

        def fetch(part: str) -> Tensor:
            tensor = self.entry.read(part).to(device)
            if tensor.is_floating_point():
                tensor = tensor.to(self._type_of(part, tensor.dtype, dtype))
                if not tensor.isfinite().all():
                    raise self.entry.error(f"{part} holds NaN or infinity as {tensor.dtype}")
            return tensor

        try:
            return self.build(fetch)
        except (ValueError, UnsupportedError) as error:
            raise self.entry.error(error) from error

    def _type_of(self, part: str, stored: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
        if part != "bias" and self.scheme == "int8":
            return torch.float32
        if part != "bias" and self.scheme == "w4a16":
            return input_dtype(wanted or stored, stored)
        return wanted or stored


def fetch_bias(entry: Entry, fetch: Fetch) -> Tensor | None:
    return fetch("bias") if "bias" in entry else None

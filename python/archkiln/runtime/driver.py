"""What the CUDA and HIP drivers have in common: a table of C functions, found by name."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from archkiln.errors import DriverError

RELAXED_CAPTURE = 2  # the same value in both APIs


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    arch: str
    units: int

    def __str__(self) -> str:
        return f"{self.name}, {self.arch}"


class Driver(ABC):
    """`library` is the vendor's, or any stand-in that has its functions as ctypes attributes."""

    backend: ClassVar[str]
    launch_functions: ClassVar[tuple[str, ...]]  # those that the extension calls itself
    capture_mode_function: ClassVar[str]

    def __init__(self, library: Any, source: str) -> None:
        self.library, self.source = library, source
        self.objection = cache(self._objection)

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def describe(self, ordinal: int) -> DeviceInfo: ...

    @abstractmethod
    def context(self, ordinal: int) -> int:
        """The handle that makes a device current, or 0 if its ordinal does."""

    @abstractmethod
    def load(self, image: object) -> int:
        """Load on the current device, from a pointer to bytes that outlive the module."""

    @abstractmethod
    def function(self, module: int, name: str, shared_bytes: int) -> int: ...

    @abstractmethod
    def error_name(self, status: int) -> str: ...

    def addresses(self) -> dict[str, int]:
        return {name: self._address(name) for name in self.launch_functions}

    def _objection(self, compiler: str) -> str:
        """Why it cannot run what a compiler, such as "nvcc 13.0", made. Or ""."""
        try:
            self.addresses()
            self.symbol(self.capture_mode_function)
        except DriverError as error:
            return str(error)
        return ""

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Loading is no stream work, but a graph capture on any thread could forbid it."""
        mode = ctypes.c_int(RELAXED_CAPTURE)
        self.call(self.capture_mode_function, ctypes.byref(mode))
        try:
            yield
        finally:
            self.call(self.capture_mode_function, ctypes.byref(mode))

    def failure(self, name: str, status: int) -> DriverError:
        return DriverError(
            f"{name} failed with {self.error_name(status)} ({status}) in {self.source}"
        )

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.symbol(name)(*arguments):
            raise self.failure(name, status)

    def result(self, kind: Any, name: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives its result."""
        value = kind()
        self.call(name, ctypes.byref(value), *arguments)
        return int(value.value or 0)

    def symbol(self, name: str) -> Any:
        try:
            return getattr(self.library, name)
        except AttributeError:
            needed = "archkiln needs a CUDA 12 driver or ROCm 6, or later"
            raise DriverError(f"{self.source} has no {name}: {needed}") from None

    def _address(self, name: str) -> int:
        return ctypes.cast(self.symbol(name), ctypes.c_void_p).value or 0

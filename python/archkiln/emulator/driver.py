"""A stand-in for the HIP runtime. Its functions are C function pointers, as the real ones are."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from archkiln.emulator.program import Kernel, Program
from archkiln.errors import DriverError
from archkiln.runtime.bundle import bundle_entries
from archkiln.runtime.driver import DeviceInfo
from archkiln.runtime.hip import DeviceProperties, HipDriver

STATUS_CODES = {
    "hipErrorInvalidDevice": 101,
    "hipErrorNoBinaryForGpu": 209,
    "hipErrorNotFound": 500,
    "hipErrorLaunchFailure": 719,
}
_STATUS_NAMES = {code: ctypes.create_string_buffer(n.encode()) for n, code in STATUS_CODES.items()}
_BUNDLE_HEADER_BYTES = 4096
_VERSION = 60_400_000

_program = lru_cache(maxsize=64)(Program)


@dataclass(frozen=True)
class Request:
    """A launch, as the driver received it."""

    device: int
    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    stream: int
    arguments: bytes


class StandInHip(HipDriver):
    """Has the given devices, loads real images, and hands each launch to `execute`."""

    def __init__(self, devices: Sequence[DeviceInfo], execute: Callable[[Request], None]) -> None:
        self.devices, self.execute, self.current = devices, execute, 0
        self._handles: list[tuple[int, Any]] = [(-1, None)]  # with the device that owns each
        self._raised: BaseException | None = None
        pointers, number = POINTER(c_void_p), POINTER(c_int)
        functions: dict[str, tuple[Any, ...]] = {
            "hipRuntimeGetVersion": (lambda out: _put(out, _VERSION), number),
            "hipGetDeviceCount": (lambda out: _put(out, len(devices)), number),
            "hipGetDevice": (lambda out: _put(out, self.current), number),
            "hipSetDevice": (self._set_device, c_int),
            "hipGetDevicePropertiesR0600": (self._properties, POINTER(DeviceProperties), c_int),
            "hipThreadExchangeStreamCaptureMode": (lambda mode: 0, number),
            "hipModuleLoadData": (self._load, pointers, c_void_p),
            "hipModuleGetFunction": (self._function, pointers, c_void_p, c_char_p),
            "hipModuleLaunchKernel": (
                self._launch,
                c_void_p,
                *[c_uint] * 7,
                c_void_p,
                pointers,
                pointers,
            ),
        }
        library = SimpleNamespace(
            hipGetErrorName=ctypes.CFUNCTYPE(c_void_p, c_int)(
                lambda code: (
                    ctypes.addressof(_STATUS_NAMES[code]) if code in _STATUS_NAMES else None
                )
            ),
            **{
                name: ctypes.CFUNCTYPE(c_int, *types)(self._guarded(function))
                for name, (function, *types) in functions.items()
            },
        )
        super().__init__(library, "the stand-in HIP runtime")

    def failure(self, name: str, status: int) -> DriverError:
        raised, self._raised = self._raised, None
        if raised is not None:
            raise raised
        return super().failure(name, status)

    def _guarded(self, function: Callable[..., int]) -> Callable[..., int]:
        """An exception cannot cross C, so it waits here until the failure is reported."""

        def guarded(*arguments: Any) -> int:
            try:
                return function(*arguments)
            except BaseException as error:
                self._raised = error
                return STATUS_CODES["hipErrorLaunchFailure"]

        return guarded

    def _set_device(self, ordinal: int) -> int:
        if not 0 <= ordinal < len(self.devices):
            return STATUS_CODES["hipErrorInvalidDevice"]
        self.current = ordinal
        return 0

    def _properties(self, out: Any, ordinal: int) -> int:
        info, properties = self.devices[ordinal], out.contents
        properties.name, properties.gcnArchName = info.name.encode(), info.arch.encode()
        properties.multiProcessorCount = info.units
        return 0

    def _load(self, out: Any, image: int) -> int:
        entries = bundle_entries(ctypes.string_at(image, _BUNDLE_HEADER_BYTES))
        span = entries.get(self.devices[self.current].arch.partition(":")[0])
        if span is None:
            return STATUS_CODES["hipErrorNoBinaryForGpu"]
        return self._hand_out(
            out, _program(ctypes.string_at(image + span.start, span.stop - span.start))
        )

    def _function(self, out: Any, module: int, name: bytes) -> int:
        kernel = self._handles[module][1].kernels.get(name.decode())
        return self._hand_out(out, kernel) if kernel else STATUS_CODES["hipErrorNotFound"]

    def _hand_out(self, out: Any, thing: Program | Kernel) -> int:
        self._handles.append((self.current, thing))
        return _put(out, len(self._handles) - 1)

    def _launch(self, function: int, *rest: Any) -> int:
        owner, kernel = self._handles[function]
        if owner != self.current:
            return STATUS_CODES["hipErrorInvalidDevice"]
        shared_bytes, stream, parameters, _extra = rest[6:]
        packed = b""
        for index, (offset, size) in enumerate(kernel.explicit_args):
            packed = packed.ljust(offset, b"\0") + ctypes.string_at(parameters[index], size)
        self.execute(Request(owner, kernel, rest[:3], rest[3:6], shared_bytes, stream or 0, packed))
        return 0


def _put(out: Any, value: int) -> int:
    out[0] = value
    return 0

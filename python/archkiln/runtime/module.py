"""One built module's devices and loaded images. Its extension calls in here on the slow paths."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from archkiln.errors import DriverError, UnsupportedError
from archkiln.expressions import Number
from archkiln.names import suggest
from archkiln.runtime.discovery import default_driver, torch_backend
from archkiln.runtime.driver import DeviceInfo, Driver
from archkiln.runtime.manifest import Manifest

HOST = -1  # the device index of host memory, as in torch; only a stand-in driver can serve it


@dataclass
class OpenDevice:
    """The extension copies the fields from `ordinal` to `addresses`."""

    driver: Driver
    target: dict[str, Any]
    ordinal: int
    target_index: int
    units: int
    context: int
    addresses: dict[str, int]
    modules: dict[tuple[str, int], int] = field(default_factory=dict)  # by op and offset
    launched: set[str] = field(default_factory=set)  # the names of instances


class KernelModule:
    def __init__(self, package: str) -> None:
        self.package = package
        self._drivers: dict[bool, Driver] = {}  # by whether it serves host memory
        self._devices: dict[tuple[Driver, int], OpenDevice] = {}
        self._images: dict[tuple[str, str], ctypes.Array[ctypes.c_char]] = {}
        self._lock, self._redirecting = threading.RLock(), threading.RLock()

    @cached_property
    def manifest(self) -> Manifest:
        import_module(self.package)
        folders = [Path(folder, "images") for folder in sys.modules[self.package].__path__]
        return Manifest(next(filter(Path.is_dir, folders), folders[0]))

    @property
    def serves_host(self) -> bool:
        return True in self._drivers

    def describe(self, index: int) -> DeviceInfo:
        """Creates no context on the device."""
        driver, ordinal = self._locate(index)
        if not 0 <= ordinal < (count := driver.device_count()):
            raise UnsupportedError(f"there is no device {index}: {driver.source} has {count}")
        return driver.describe(ordinal)

    def serving(self, index: int) -> tuple[dict[str, Any] | None, str]:
        """The target that runs on a device, or None and why not. Creates no context."""
        return self.manifest.serving(self._locate(index)[0], self.describe(index).arch)

    def open(self, index: int, function: str = "archkiln") -> OpenDevice:
        driver, ordinal = key = self._locate(index)
        with self._lock:
            if key not in self._devices:
                target, reason = self.serving(index)
                if target is None:
                    self.raise_unsupported(index, function, reason)
                position, units = self.manifest.targets.index(target), self.describe(index).units
                context, addresses = driver.context(ordinal), driver.addresses()
                self._devices[key] = OpenDevice(
                    driver, target, ordinal, position, units, context, addresses
                )
            return self._devices[key]

    def function(self, index: int, instance_index: int) -> int:
        """The extension has made the device current."""
        instance = self.manifest.data["instances"][instance_index]
        device = self.open(index)
        driver, op = device.driver, instance["op"]
        shared_bytes = instance["builds"][device.target["name"]]["shared_bytes"]
        offset, _ = self.manifest.span(op, device.target, instance["name"])
        try:
            with self._lock, driver.outside_capture():
                if (op, offset) not in device.modules:
                    image = ctypes.byref(self._image(op, driver.backend), offset)
                    device.modules[op, offset] = driver.load(image)
                handle = driver.function(device.modules[op, offset], instance["name"], shared_bytes)
        except DriverError as error:
            raise DriverError(
                f"cannot load {instance['name']} on {self._name(index)}: {error}. The image was "
                f"built with {self.manifest.data['compilers'][driver.backend]}, and the driver "
                f"supports {driver.backend.upper()} {driver.version()}."
            ) from None
        device.launched.add(instance["name"])
        return handle

    def refuse(self, index: int, function: str, arguments: tuple[Number, ...]) -> NoReturn:
        names = self.manifest.data["functions"][function]["arguments"]
        codes = dict(zip(names, arguments, strict=True))
        reason = self.manifest.objection(function, self.open(index).target, codes)
        self.raise_unsupported(index, function, reason or "its sizes overflow 64 bits")

    def raise_unsupported(self, index: int, function: str, reason: str) -> NoReturn:
        raise UnsupportedError(f"{function} cannot run on {self._name(index)}: {reason}")

    def raise_driver_error(self, index: int, call: str, status: int, instance: int) -> NoReturn:
        kernel = self.manifest.data["instances"][instance]["name"] if instance >= 0 else "a kernel"
        error = self.open(index).driver.failure(call, status)
        raise DriverError(f"cannot launch {kernel} on {self._name(index)}: {error}")

    @contextmanager
    def using(self, driver: Driver, *, for_host: bool = False) -> Iterator[None]:
        """Send launches to another driver: those on GPUs, or those on device -1."""
        if not self._redirecting.acquire(blocking=False):
            raise DriverError("another thread is in the emulator, which serves one at a time")
        before = self._drivers
        self._drivers = before | {for_host: driver}
        try:
            self._extension._forget_devices()
            yield
        finally:
            self._drivers = before
            if driver not in before.values():
                self._devices = {k: v for k, v in self._devices.items() if k[0] is not driver}
            self._redirecting.release()
            self._extension._forget_devices()

    @contextmanager
    def pinned(self, schedule: str) -> Iterator[None]:
        """Prefer `kernel.schedule`, in every thread, wherever it can serve a call."""
        names = self.manifest.data["schedules"]
        if schedule not in names:
            raise UnsupportedError(f"unknown schedule {schedule!r}. {suggest(schedule, names)}")
        self._extension._pin(names.index(schedule))
        try:
            yield
        finally:
            self._extension._pin(-1)

    @contextmanager
    def recording(self, index: int) -> Iterator[set[str]]:
        """Collects the names of the instances that a device launches."""
        self._extension._forget_devices()
        device = self.open(index)
        device.launched = set()
        yield device.launched

    @contextmanager
    def launching_nothing(self, index: int) -> Iterator[None]:
        """Everything but the driver's own launch call happens, so that the rest can be timed."""
        device = self.open(index)
        real = device.addresses
        idle = {name: self._extension._DO_NOTHING for name in real if "Launch" in name}
        device.addresses = real | idle
        self._extension._forget_devices()
        try:
            yield
        finally:
            device.addresses = real
            self._extension._forget_devices()

    @property
    def _extension(self) -> Any:
        return import_module(f"{self.package}.launch")

    def _locate(self, index: int) -> tuple[Driver, int]:
        if index == HOST and self.serves_host:
            return self._drivers[True], 0
        return self._drivers.get(False) or _process_driver(), index

    def _name(self, index: int) -> str:
        return f"device {index} ({self.describe(index)})"

    def _image(self, op: str, backend: str) -> ctypes.Array[ctypes.c_char]:
        if (op, backend) not in self._images:
            self._images[op, backend] = ctypes.create_string_buffer(
                self.manifest.image(op, backend)
            )
        return self._images[op, backend]


class _TorchWatch:
    """Extensions keep the devices that they opened, so that a launch need not ask. This import
    hook finds no module: it only makes them ask again once torch has brought its runtime."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "torch.version":
            for package in list(_modules):
                if extension := sys.modules.get(f"{package}.launch"):
                    extension._forget_devices()


def _process_driver() -> Driver:
    """A choice made before torch was imported ends there, since its tensors need its runtime."""
    backend = torch_backend()
    with _choosing:
        if backend not in _chosen:
            _chosen[backend] = default_driver()
            if "torch" not in sys.modules:
                sys.meta_path.insert(0, _TorchWatch)
        return _chosen[backend]


_choosing = threading.Lock()
_chosen: dict[str | None, Driver] = {}  # by torch's backend at the time
_modules: dict[str, KernelModule] = {}


def module_of(package: str = "archkiln") -> KernelModule:
    return _modules.get(package) or _modules.setdefault(package, KernelModule(package))


def use_served_gpu(package: str = "archkiln") -> None:
    """Make torch's current GPU the first that has code, since an integrated one may come first."""
    cuda, module = import_module("torch").cuda, module_of(package)
    count = cuda.device_count() if cuda.is_available() else 0
    if index := next((index for index in range(count) if module.serving(index)[0]), 0):
        cuda.set_device(index)

"""Find the vendor's driver library."""

import ctypes
import os
import re
import sys
from pathlib import Path

from archkiln.errors import DriverError
from archkiln.runtime.cuda import CudaDriver
from archkiln.runtime.driver import Driver
from archkiln.runtime.hip import HipDriver

BACKENDS = ("cuda", "hip")
_WINDOWS = sys.platform == "win32"


def open_driver(backend: str) -> Driver:
    if backend == "cuda":
        return CudaDriver(*_open(["nvcuda.dll" if _WINDOWS else "libcuda.so.1"], "NVIDIA driver"))
    # Pointers and streams mean nothing to a second copy of the runtime, and torch bundles its own.
    loaded = loaded_hip_runtime()
    return HipDriver(*_open([loaded] if loaded else _installed_hip_runtimes(), "HIP runtime"))


def default_driver() -> Driver:
    """The backend that the process already uses, or else the first that has a device."""
    if backend := _backend_in_use():
        return open_driver(backend)
    problems = []
    for backend in BACKENDS:
        try:
            driver = open_driver(backend)
            if driver.device_count():
                return driver
            problems.append(f"{driver.source} sees no device")
        except DriverError as error:
            problems.append(str(error))
    raise DriverError(f"no usable GPU: {'; '.join(problems)}")


def loaded_hip_runtime() -> str | None:
    if sys.platform == "win32":
        handle = ctypes.WinDLL("kernel32").GetModuleHandleW
        handle.restype = ctypes.c_void_p
        return next(filter(handle, _installed_hip_runtimes()), None)
    maps = Path("/proc/self/maps")
    mapped = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    found = re.search(r"/.*/libamdhip64[^/\n]*\.so[.\w-]*$", mapped, re.MULTILINE)
    return found[0] if found else None


def _backend_in_use() -> str | None:
    if loaded_hip_runtime():
        return "hip"
    torch_build = sys.modules.get("torch.version")
    return next((backend for backend in BACKENDS if getattr(torch_build, backend, None)), None)


def _installed_hip_runtimes() -> list[str]:
    if _WINDOWS:
        return [f"amdhip64_{major}.dll" for major in range(12, 5, -1)]
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    versioned = [f"libamdhip64.so.{major}" for major in range(12, 5, -1)]
    return ["libamdhip64.so", *versioned, *map(str, sorted(rocm.glob("libamdhip64.so*")))]


def _open(names: list[str], what: str) -> tuple[ctypes.CDLL, str]:
    errors = []
    for name in names:
        try:
            return ctypes.CDLL(name), name
        except OSError as error:
            errors.append((name, str(error)))
    # A library that is there but will not load says more than the names that are not there.
    telling = (text for name, text in errors if not text.startswith(f"{name}: cannot open"))
    raise DriverError(f"no {what} could be loaded ({next(telling, errors[0][1])})")

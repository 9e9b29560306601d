"""Find the vendor's driver library."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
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
    """torch's backend, or else one that the process already uses, or the first with a device."""
    if backend := torch_backend() or ("hip" if loaded_hip_runtime() else None):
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


def torch_backend() -> str | None:
    """None until a torch for GPUs is imported. It waits for a thread that is importing one."""
    build = sys.modules.get("torch") and getattr(import_module("torch"), "version", None)
    return next((backend for backend in reversed(BACKENDS) if getattr(build, backend, None)), None)


def loaded_hip_runtime() -> str | None:
    if sys.platform == "win32":
        handle = ctypes.WinDLL("kernel32").GetModuleHandleW
        handle.restype = ctypes.c_void_p
        return next(filter(handle, _installed_hip_runtimes()), None)
    # As the dynamic linker binds torch's own calls: to a global symbol, or else to a dependency's.
    for user in (None, getattr(sys.modules.get("torch._C"), "__file__", None)):
        with suppress(AttributeError):
            function = ctypes.CDLL(user).hipRuntimeGetVersion
            address = ctypes.cast(function, ctypes.c_void_p).value or 0
            if holders := [path for span, path in _mapped_hip_runtimes() if address in span]:
                return holders[0]
    # Libraries are mapped from the top down, so the last is the one that was loaded first.
    return next((path for _, path in reversed(_mapped_hip_runtimes())), None)


def _mapped_hip_runtimes() -> list[tuple[range, str]]:
    maps = Path("/proc/self/maps")
    mapped = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    found = re.findall(r"(?m)^(\w+)-(\w+) [^/\n]*(/.*/libamdhip64[^/\n]*\.so[.\w-]*)$", mapped)
    return [(range(int(start, 16), int(end, 16)), path) for start, end, path in found]


def _installed_hip_runtimes() -> list[str]:
    if _WINDOWS:
        return [f"amdhip64_{major}.dll" for major in range(12, 5, -1)]
    # torch's own comes first, since a torch imported later may be given whichever we have loaded.
    torch = PathFinder.find_spec("torch")
    homes = [*((torch and torch.submodule_search_locations) or ())]
    bundled, rocm = (
        [str(file) for home in some for file in sorted(Path(home, "lib").glob("libamdhip64*.so*"))]
        for some in (homes, [os.environ.get("ROCM_PATH", "/opt/rocm")])
    )
    versioned = [f"libamdhip64.so.{major}" for major in range(12, 5, -1)]
    return [*bundled, "libamdhip64.so", *versioned, *rocm]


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

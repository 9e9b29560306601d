"""NVIDIA's driver API."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p

from archkiln.runtime.driver import DeviceInfo, Driver

MULTIPROCESSOR_COUNT = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CudaDriver(Driver):
    backend = "cuda"
    launch_functions = (
        "cuCtxGetCurrent",
        "cuCtxPushCurrent_v2",
        "cuCtxPopCurrent_v2",
        "cuLaunchKernelEx",
        "cuTensorMapEncodeTiled",
    )
    capture_mode_function = "cuThreadExchangeStreamCaptureMode"

    def version(self) -> str:
        number = self.result(c_int, "cuDriverGetVersion")
        return f"{number // 1000}.{number % 1000 // 10}"

    def _objection(self, compiler: str) -> str:
        # A driver runs the machine code of every release of its own major version, and of earlier.
        needed, version = int(compiler.split()[-1].partition(".")[0]), self.version()
        if int(version.partition(".")[0]) >= needed:
            return super()._objection(compiler)
        return (
            f"this build's code is from {compiler}, which needs a driver for CUDA {needed} or "
            f"later, and {self.source} supports CUDA {version}. Upgrade the driver"
            + (", or install the +cu12 wheel" if version.startswith("12.") else "")
        )

    def device_count(self) -> int:
        self.call("cuInit", 0)
        return self.result(c_int, "cuDeviceGetCount")

    def describe(self, ordinal: int) -> DeviceInfo:
        device = self.result(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        major, minor, units = (
            self.result(c_int, "cuDeviceGetAttribute", attribute, device)
            for attribute in (
                COMPUTE_CAPABILITY_MAJOR,
                COMPUTE_CAPABILITY_MINOR,
                MULTIPROCESSOR_COUNT,
            )
        )
        return DeviceInfo(name.value.decode(), f"sm{major}{minor}", units)

    def context(self, ordinal: int) -> int:
        device = self.result(c_int, "cuDeviceGet", ordinal)
        return self.result(c_void_p, "cuDevicePrimaryCtxRetain", device)

    def load(self, image: object) -> int:
        return self.result(c_void_p, "cuModuleLoadData", image)

    def function(self, module: int, name: str, shared_bytes: int) -> int:
        handle = self.result(c_void_p, "cuModuleGetFunction", c_void_p(module), name.encode())
        self.call(
            "cuFuncSetAttribute", c_void_p(handle), MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
        )
        return handle

    def error_name(self, status: int) -> str:
        name = c_char_p()
        self.symbol("cuGetErrorName")(status, byref(name))
        return (name.value or b"an unknown error").decode()

"""A stand-in for NVIDIA's driver, which records what it is asked."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

from archkiln.runtime import cuda
from archkiln.tuning.launcher import CudaLaunchConfig

FATBIN_MAGIC = bytes.fromhex("50ed55ba")
ERROR_NAME = ctypes.create_string_buffer(b"CUDA_ERROR_PLANTED")


class StandInCuda(cuda.CudaDriver):
    """Device i has the context 100 + i. `failing` maps a function to the status it returns."""

    def __init__(self, *capabilities, version=13020):
        self.capabilities, self.failing = capabilities, {}
        self.stack, self.retained, self.images, self.functions = [], [], [], []
        self.launches, self.tensor_maps = [], []
        number, pointer, wide = POINTER(c_int), POINTER(c_void_p), POINTER(c_uint64)
        table = {
            "cuInit": (lambda flags: None, c_uint),
            "cuDriverGetVersion": (lambda out: put(out, version), number),
            "cuDeviceGetCount": (lambda out: put(out, len(capabilities)), number),
            "cuDeviceGet": (put, number, c_int),
            "cuDeviceGetName": (
                lambda out, size, device: ctypes.memmove(out, b"Card", 5),
                c_void_p,
                c_int,
                c_int,
            ),
            "cuDeviceGetAttribute": (self.attribute, number, c_int, c_int),
            "cuDevicePrimaryCtxRetain": (self.retain, pointer, c_int),
            "cuCtxGetCurrent": (lambda out: put(out, self.stack[-1] if self.stack else 0), pointer),
            "cuCtxPushCurrent_v2": (self.stack.append, c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: put(out, self.stack.pop()), pointer),
            "cuThreadExchangeStreamCaptureMode": (lambda mode: None, number),
            "cuModuleLoadData": (self.load_data, pointer, c_void_p),
            "cuModuleGetFunction": (self.get_function, pointer, c_void_p, c_char_p),
            "cuFuncSetAttribute": (
                lambda f, _, size: self.functions[f - 1].update(shared=size),
                c_void_p,
                c_int,
                c_int,
            ),
            "cuLaunchKernelEx": (
                self.launch,
                POINTER(CudaLaunchConfig),
                c_void_p,
                pointer,
                pointer,
            ),
            "cuTensorMapEncodeTiled": (
                self.encode,
                c_void_p,
                c_int,
                c_uint,
                c_void_p,
                wide,
                wide,
                POINTER(c_uint),
            ),
            "cuGetErrorName": (
                lambda status, out: put(out, ctypes.addressof(ERROR_NAME)),
                c_int,
                POINTER(c_char_p),
            ),
        }
        functions = {name: self.exported(name, *entry) for name, entry in table.items()}
        super().__init__(SimpleNamespace(**functions), "the stand-in CUDA driver")

    def exported(self, name, function, *types):
        def call(*arguments):
            if name not in self.failing:
                function(*arguments)
            return self.failing.get(name, 0)

        return ctypes.CFUNCTYPE(c_int, *types)(call)

    def attribute(self, out, which, device):
        major, minor = self.capabilities[device]
        out[0] = {cuda.COMPUTE_CAPABILITY_MAJOR: major, cuda.COMPUTE_CAPABILITY_MINOR: minor}.get(
            which, 132
        )

    def retain(self, out, device):
        self.retained.append(device)
        out[0] = 100 + device

    def load_data(self, out, image):
        size = 16 + int.from_bytes(ctypes.string_at(image + 8, 8), "little")
        self.images.append(
            ctypes.string_at(image, size if ctypes.string_at(image, 4) == FATBIN_MAGIC else 0)
        )
        out[0] = len(self.images)

    def get_function(self, out, module, name):
        self.functions.append(
            {"name": name.decode(), "image": self.images[module - 1], "loaded_in": self.stack[-1]}
        )
        out[0] = len(self.functions)

    def encode(self, out, kind, rank, address, sizes, strides, box):
        self.tensor_maps.append((address, sizes[:rank], strides[: rank - 1], box[:rank]))

    def launch(self, config, function, arguments, extra):
        config = config.contents
        self.launches.append(
            SimpleNamespace(
                **self.functions[function - 1],
                context=self.stack[-1],
                grid=tuple(config.grid),
                shared_bytes=config.shared_bytes,
                stream=config.stream,
                attributes={a.id: a.value[0] for a in config.attributes[: config.attribute_count]},
            )
        )


def put(out, value):
    out[0] = value

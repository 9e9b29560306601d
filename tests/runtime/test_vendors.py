"""Our own declarations against the vendors' headers, and our images against ROCm itself."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from archkiln.compiler.toolchain import find_compiler
from archkiln.emulator.driver import STATUS_CODES
from archkiln.runtime import cuda
from archkiln.runtime.bundle import bundle_entries
from archkiln.runtime.driver import RELAXED_CAPTURE
from archkiln.runtime.hip import DeviceProperties
from support.machines import MANIFEST
from support.projects import REPOSITORY

ROCM, HIP_HEADERS = Path(sys.prefix, "rocm/lib"), Path(sys.prefix, "hip-headers")
needs_rocm = pytest.mark.skipif(
    not ROCM.is_dir(), reason="needs ROCm's runtime: run `ci/setup vendor` with micromamba"
)

PRELUDE = """
#include <cstddef>
#include <type_traits>
#include "runtime/driver.h"
using namespace ak::runtime;
// Two functions are called alike if they pass the same sizes, and pointers in the same places.
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class R, class... A, class S, class... B>
constexpr bool same_call(R (*)(A...), S (*)(B...)) { return alike<R, S> && (alike<A, B> && ...); }
#define CALLS(theirs, ...) same_call(decltype(&theirs)(), decltype(__VA_ARGS__)())
#define TAKES(theirs, ...) same_call(decltype(&theirs)(), (int (*)(__VA_ARGS__)) nullptr)
"""


def compile_assertions(include, header, claims):
    source = f"#include <{header}>\n{PRELUDE}" + "".join(
        f"static_assert({claim});\n" for claim in claims
    )
    command = ["c++", "-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-xc++", "-"]
    done = subprocess.run(
        [*command, f"-I{include}", f"-I{REPOSITORY / 'src'}"],
        input=source,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr


def test_cuda_declarations():
    offsets = {
        "blockDimX": "block",
        "sharedMemBytes": "shared_bytes",
        "hStream": "stream",
        "attrs": "attributes",
        "numAttrs": "attribute_count",
    }
    attributes = ("MULTIPROCESSOR_COUNT", "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
    claims = [
        *(
            f"offsetof(CUlaunchConfig, {a}) == offsetof(CudaLaunchConfig, {b})"
            for a, b in offsets.items()
        ),
        *(f"CU_DEVICE_ATTRIBUTE_{name} == {getattr(cuda, name)}" for name in attributes),
        f"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == {cuda.MAX_DYNAMIC_SHARED_SIZE_BYTES}",
        f"CU_STREAM_CAPTURE_MODE_RELAXED == {RELAXED_CAPTURE}",
        "sizeof(CUlaunchConfig) == sizeof(CudaLaunchConfig)",
        "sizeof(CUlaunchAttribute) == sizeof(CudaLaunchAttribute)",
        "offsetof(CUlaunchAttribute, value) == offsetof(CudaLaunchAttribute, value)",
        "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION == kCudaClusterDimension",
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION == kCudaProgrammaticSerialization",
        "sizeof(CUtensorMap) == sizeof(TensorMap) && alignof(TensorMap) >= 64",
        "CU_TENSOR_MAP_L2_PROMOTION_L2_256B == kCudaL2Promotion256Bytes",
        *(
            f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size} == tensor_map_type({size})"
            for size in (1, 2, 4)
        ),
        *(f"CU_TENSOR_MAP_SWIZZLE_{size}B == tensor_map_swizzle({size})" for size in (32, 64, 128)),
        "CU_TENSOR_MAP_SWIZZLE_NONE == tensor_map_swizzle(0)",
        "CU_TENSOR_MAP_INTERLEAVE_NONE == 0 && CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE == 0",
        "CALLS(cuCtxGetCurrent, CudaDriver::get_context)",
        "CALLS(cuCtxPushCurrent_v2, CudaDriver::push_context)",
        "CALLS(cuCtxPopCurrent_v2, CudaDriver::pop_context)",
        "CALLS(cuLaunchKernelEx, CudaDriver::launch)",
        "CALLS(cuTensorMapEncodeTiled, CudaDriver::encode_tensor_map)",
        "TAKES(cuDeviceGetName, char*, int, int) && TAKES(cuDeviceGetAttribute, int*, int, int)",
        "TAKES(cuDevicePrimaryCtxRetain, void**, int) && TAKES(cuModuleLoadData, void**, void*)",
        "TAKES(cuModuleGetFunction, void**, void*, char*)",
        "TAKES(cuFuncSetAttribute, void*, int, int)",
    ]
    compile_assertions(find_compiler("cuda").path.parents[1] / "include", "cuda.h", claims)


@pytest.mark.skipif(not HIP_HEADERS.is_dir(), reason="needs the HIP headers: run `ci/setup vendor`")
def test_hip_declarations():
    fields = [name for name, _ in DeviceProperties._fields_ if not name.startswith("_")]
    claims = [
        *(
            f"offsetof(hipDeviceProp_tR0600, {f}) == {getattr(DeviceProperties, f).offset}"
            for f in fields
        ),
        *(f"{name} == {code}" for name, code in STATUS_CODES.items()),
        f"sizeof(hipDeviceProp_tR0600) == {ctypes.sizeof(DeviceProperties)}",
        f"hipStreamCaptureModeRelaxed == {RELAXED_CAPTURE}",
        "CALLS(hipGetDevice, HipDriver::get_device) && CALLS(hipSetDevice, HipDriver::set_device)",
        "CALLS(hipModuleLaunchKernel, HipDriver::launch)",
        "TAKES(hipGetDevicePropertiesR0600, void*, int) && TAKES(hipModuleLoadData, void**, void*)",
        "TAKES(hipModuleGetFunction, void**, void*, char*)",
        "TAKES(hipThreadExchangeStreamCaptureMode, int*)",
    ]
    compile_assertions(HIP_HEADERS, "hip/hip_runtime_api.h", claims)


@needs_rocm
@pytest.mark.skipif(torch.version.hip is not None, reason="torch has a HIP runtime of its own")
def test_the_real_hip_runtime_has_our_functions_and_finds_no_device():
    code = f"""
import ctypes
from archkiln import DriverError
from archkiln.runtime.discovery import default_driver
from archkiln.runtime.module import module_of
ctypes.CDLL({str(ROCM / "libamdhip64.so.6")!r})
driver = default_driver()
assert all(driver.addresses().values())
for name in ("hipGetDevicePropertiesR0600", "hipModuleGetFunction", driver.capture_mode_function):
    driver.symbol(name)
try:
    driver.load(module_of().manifest.image("int8_linear", "hip"))
except DriverError as error:
    print(error)
"""
    assert "hipModuleLoadData failed with hipErrorNoDevice" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


@pytest.mark.skipif(not shutil.which("clang-offload-bundler-22"), reason="run `ci/setup vendor`")
def test_clangs_bundler_reads_our_compressed_bundles(tmp_path):
    file = MANIFEST.folder / MANIFEST.data["images"]["int8_linear"]["hip"]["file"]
    command = ["clang-offload-bundler-22", "--unbundle", "--type=o", "--verbose", f"--input={file}"]
    command += ["--targets=hipv4-amdgcn-amd-amdhsa--gfx1201", f"--output={tmp_path / 'code'}"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Hashes match: Yes" in said
    image = MANIFEST.image("int8_linear", "hip")
    assert (tmp_path / "code").read_bytes() == image[bundle_entries(image)["gfx1201"]]


@needs_rocm
def test_rocms_code_object_manager_finds_every_kernel(tmp_path):
    # In a process of its own, since comgr brings an LLVM.
    script = Path(__file__).with_name("read_with_comgr.py")
    targets = [target for target in MANIFEST.targets if target["backend"] == "hip"]
    for op in MANIFEST.data["ops"]:
        (tmp_path / op).write_bytes(MANIFEST.image(op, "hip"))
        command = [sys.executable, script, ROCM / "libamd_comgr.so.2", tmp_path / op]
        found = json.loads(
            subprocess.check_output([*command, *(target["arch"] for target in targets)])
        )
        assert found == {
            t["arch"]: sorted(i["name"] for i in MANIFEST.instances(t["name"], op)) for t in targets
        }

"""Importing never needs torch, a driver or a GPU."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import archkiln
from support.projects import REPOSITORY


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_torch():
    printed = python("""
import sys
sys.modules["torch"] = None
import archkiln as ak, archkiln.launch
from archkiln.cli import main
assert ak.supports("int8_linear", target="gfx1201")
maps = open("/proc/self/maps").read()
assert "libcuda" not in maps and "libamdhip" not in maps
assert main(["info"]) == 0
try:
    ak.int8_linear
except ModuleNotFoundError as error:
    print(error)
""")
    assert "torch: not usable" in printed
    assert "archkiln.int8_linear needs torch" in printed


def test_importing_the_modules_does_not_load_dynamo():
    assert python("import sys, archkiln.nn; print('torch._dynamo' in sys.modules)") == "False\n"


def installed_with(requirement):
    """The distributions that pip installs for a requirement."""
    names = {canonicalize_name(requirement.name)}
    for line in metadata.requires(requirement.name) or ():
        needed = Requirement(line)
        extras = ({"extra": extra} for extra in ("", *requirement.extras))
        if needed.marker is None or any(map(needed.marker.evaluate, extras)):
            names |= installed_with(needed)
    return names


def test_the_wheel_beside_torch_needs_no_extra(tmp_path):
    present = installed_with(Requirement("archkiln")) | installed_with(Requirement("torch"))
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not present & set(map(canonicalize_name, owners))
    ]
    assert "transformers" in absent
    python(f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import torch, archkiln as ak
def model():
    return torch.nn.Sequential(torch.nn.Linear(256, 64, dtype=torch.bfloat16))
saved, loaded, x = model(), model(), torch.randn(3, 256, dtype=torch.bfloat16)
ak.nn.quantize(saved, "int8")
ak.checkpoints.save(saved, {str(tmp_path / "model.safetensors")!r})
ak.checkpoints.load(loaded, {str(tmp_path / "model.safetensors")!r})
assert torch.equal(saved(x), loaded(x))
""")


def test_the_compiler_runs_from_the_source_tree_alone():
    code = f"""
import sys
from archkiln.cli import main
assert main(["plan", "--project", {str(REPOSITORY)!r}]) == 0
assert not {{"torch", "archkiln.launch"}} & sys.modules.keys()
print(sys.modules["archkiln"].__file__)
"""
    assert str(REPOSITORY / "python") in python(code, PYTHONPATH=str(REPOSITORY / "python"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_the_first_launch_names_the_cause():
    printed = python("""
import archkiln as ak
print(ak.supports("int8_linear").reason)
try:
    ak.launch.quantize_int8_rowwise(16, 16, 16, 1, 8, 8, ak.launch.FLOAT16)
except ak.DriverError as error:
    print(error)
""")
    asked, launched = printed.splitlines()
    assert asked == launched
    assert asked.startswith("no usable GPU")
    assert "libcuda" in asked
    assert "libamdhip64" in asked


def test_the_extension_links_no_gpu_library_and_exports_only_its_entry():
    import archkiln.launch as launch

    linked = subprocess.check_output(["ldd", launch.__file__], text=True)
    assert not [word for word in ("libcuda", "libamdhip", "libtorch", "libc10") if word in linked]
    exported = subprocess.check_output(["nm", "-DC", "--defined-only", launch.__file__], text=True)
    assert "PyInit_launch" in exported
    assert "ak::" not in exported


FAKE_HIP = """
#include <stdio.h>
#include <string.h>
int hipRuntimeGetVersion(int* out) { *out = VERSION; return 0; }
int hipGetDevice(int* out) { *out = 0; return 0; }
int hipSetDevice() { return 0; }
int hipThreadExchangeStreamCaptureMode() { return 0; }
int hipModuleLoadData(long* out) { *out = 1; return 0; }
int hipModuleGetFunction(long* out) { *out = 1; return 0; }
int hipModuleLaunchKernel() { dprintf(1, "launched on %d\\n", VERSION); return 0; }
int hipGetDeviceCount(int* out) { *out = 1; return 0; }
int hipGetDevicePropertiesR0600(char* out, int device) {
  strcpy(out + 1160, "gfx1201");
  out[388] = 32;  // the processor count
  return 0;
}
"""


def library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.parametrize(
    ("name", "number", "version"),
    [
        ("libamdhip64.so.6", 60443482, "6.4"),
        ("libamdhip64.so", 70226015, "7.2"),
        ("libamdhip64-3f2a9c1b.so.7.14.0a1", 71400001, "7.14"),
        ("libamdhip64.so.10", 100000000, "10.0"),
    ],
)
def test_the_hip_runtime_already_in_the_process_is_the_one_used(tmp_path, name, number, version):
    bundled, system = tmp_path / "torch lib" / name, tmp_path / "rocm/lib/libamdhip64.so"
    for path, value in ((bundled, number), (system, 60000000)):
        library(path, FAKE_HIP, f"-DVERSION={value}")
    code = f"""
import ctypes, archkiln as ak
from archkiln.runtime.discovery import default_driver
ctypes.CDLL({str(bundled)!r})
assert ak.supports("int8_linear", device=0)
print(default_driver().version(), default_driver().source)
"""
    assert python(code, ROCM_PATH=str(tmp_path / "rocm")).strip() == f"{version} {bundled}"


FAKE_TORCH = """
import ctypes, os, sys, types
from torch import version
_C = sys.modules["torch._C"] = types.ModuleType("torch._C")
_C.__file__ = os.path.join(__path__[0], "_C.so")
runtime = ctypes.CDLL(_C.__file__, os.RTLD_NOW).runtime()
"""
FAKE_TORCH_C = """
int hipRuntimeGetVersion(int*);
int runtime() { int version; hipRuntimeGetVersion(&version); return version; }
"""
STEPS = {
    "torch": "import torch",
    "other": "ctypes.CDLL(OTHER)",
    "global": "ctypes.CDLL(OTHER, ctypes.RTLD_GLOBAL)",
    "ask": "assert ak.supports('int8_linear', device=0)",
    "launch": "ak.launch.quantize_int8_rowwise(16, 16, 16, 1, 8, 8, ak.launch.FLOAT16)",
}


@pytest.fixture(scope="module")
def two_runtimes(tmp_path_factory):
    """A torch that links a HIP runtime of its own, and another runtime."""
    site = tmp_path_factory.mktemp("site")
    own = library(site / "torch/lib/libamdhip64.so", FAKE_HIP, "-DVERSION=70000000")
    library(site / "torch/_C.so", FAKE_TORCH_C, own)
    (site / "torch/__init__.py").write_text(FAKE_TORCH)
    other = library(site / "rocm/lib/libamdhip64.so.6", FAKE_HIP, "-DVERSION=60000000")

    def run(build, steps, last):
        (site / "torch/version.py").write_text(build)
        start = f"import ctypes, sys, archkiln as ak; OTHER = {str(other)!r}"
        lines = [start, f"sys.path.insert(0, {str(site)!r})", *map(STEPS.get, steps.split()), last]
        return python("\n".join(lines), PYTHONDONTWRITEBYTECODE="1", ROCM_PATH=str(site / "rocm"))

    return run


@pytest.mark.parametrize(
    ("steps", "used"),
    [
        ("torch other launch", [7]),
        ("other torch launch", [7]),
        ("other ask torch launch", [7]),
        ("other launch torch launch", [6, 7]),
        ("launch torch launch", [7, 7]),
        ("global torch launch", [6]),  # torch's own calls go there too
    ],
)
def test_torchs_runtime_is_used_whatever_came_first(two_runtimes, steps, used):
    *launches, torchs = two_runtimes("hip = '7.0'", steps, "print(torch.runtime)").splitlines()
    assert launches == [f"launched on {major}0000000" for major in used]
    assert launches[-1] == f"launched on {torchs}"


@pytest.mark.parametrize("steps", ["torch other", "other torch", "other launch torch"])
def test_a_loaded_hip_runtime_does_not_beat_a_cuda_torch(two_runtimes, steps):
    last = f"""
sys.path.append({str(REPOSITORY / "tests")!r})
from archkiln.runtime import discovery
from support.stand_in_cuda import StandInCuda
driver = StandInCuda((9, 0))
discovery.open_driver = {{"cuda": driver}}.get
{STEPS["launch"]}
print(len(driver.launches))
"""
    assert two_runtimes("cuda = '13.0'", steps, last).splitlines()[-1] == "1"


def test_first_uses_from_several_threads():
    """The first is held inside the torch layer until the others have got as far as they can."""
    python("""
import sys, threading, time, torch, archkiln as ak
from concurrent.futures import ThreadPoolExecutor
names = ["quantize_svdquant_w4a4", "svdquant_linear", "nn", "checkpoints", "adaln"]
uses, first = [], threading.Lock()
def hold(event, arguments):
    if event == "import" and arguments[0] == "archkiln.launch" and first.acquire(blocking=False):
        uses.extend(pool.submit(getattr, ak, name) for name in names[1:])
        time.sleep(0.5)
sys.addaudithook(hold)
with ThreadPoolExecutor(len(names)) as pool:
    getattr(ak, names[0])
assert [use.result() for use in uses] == [getattr(ak, name) for name in names[1:]]
""")


@pytest.mark.parametrize("damage", ["half", "empty", "zeros"])
def test_a_damaged_extension_is_named_and_kills_nothing(tmp_path, damage):
    ignored = shutil.ignore_patterns("share", "*.fatbin", "*.hipfb")
    package = shutil.copytree(archkiln.__path__[0], tmp_path / "archkiln", ignore=ignored)
    (file,) = package.glob("launch*.so")
    whole = file.read_bytes()
    half = whole[: len(whole) // 2]
    file.write_bytes({"half": half, "empty": b"", "zeros": half.ljust(len(whole), b"\0")}[damage])
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.modules['torch'] = None\n"
    printed = python(start + "from archkiln.cli import main; assert main(['info']) == 1")
    assert re.search(f"PROBLEM the extension does not load: .*{file.name}", printed)
    if damage != "zeros":
        caught = "try:\n import archkiln.launch\nexcept ImportError as error:\n print(error)"
        assert file.name in python(start + caught)

"""Importing never needs torch, a driver or a GPU."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
#include <string.h>
int hipRuntimeGetVersion(int* out) { *out = VERSION; return 0; }
int hipGetDeviceCount(int* out) { *out = 1; return 0; }
int hipGetDevicePropertiesR0600(char* out, int device) { strcpy(out + 1160, "gfx1201"); return 0; }
"""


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
        path.parent.mkdir(parents=True)
        subprocess.run(
            ["cc", "-shared", "-fPIC", f"-DVERSION={value}", "-xc", "-", "-o", path],
            input=FAKE_HIP,
            text=True,
            check=True,
        )
    code = f"""
import ctypes, archkiln as ak
from archkiln.runtime.discovery import default_driver
ctypes.CDLL({str(bundled)!r})
assert ak.supports("int8_linear", device=0)
print(default_driver().version(), default_driver().source)
"""
    assert python(code, ROCM_PATH=str(tmp_path / "rocm")).strip() == f"{version} {bundled}"

"""The extension compiles and links for Windows. Nothing here runs it."""

import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

from archkiln.compiler.emit.host import module_source
from archkiln.compiler.plan import load_project, make_plan
from archkiln.compiler.wheel_checks import linked_libraries
from support.projects import REPOSITORY

MINGW, PYTHON = "x86_64-w64-mingw32-g++-posix", Path(sys.prefix, "windows")


@pytest.mark.skipif(
    not (shutil.which(MINGW) and PYTHON.is_dir()), reason="run `ci/setup vendor` with micromamba"
)
def test_mingw_builds_the_extension_against_the_stable_abi(tmp_path):
    matrix, launches = load_project(REPOSITORY)
    plan = make_plan(matrix, launches, matrix.select("sm90 gfx1201"))
    (tmp_path / "launch.cpp").write_text(module_source(plan, "archkiln"))
    command = [MINGW, "-std=c++20", "-shared", "-static", "-Werror", "-Wl,--no-undefined"]
    command += ["-DNB_BACKEND_MODULE=nanobind_backend", "-DPy_LIMITED_API=0x030a0000"]
    for folder in (REPOSITORY / "src", nanobind.include_dir(), PYTHON / "include"):
        command += ["-isystem", folder]
    command += ["launch.cpp", *(REPOSITORY / "src/runtime").glob("*.cpp"), PYTHON / "python3.dll"]
    subprocess.run([*command, "-o", "launch.pyd"], cwd=tmp_path, check=True)
    module = (tmp_path / "launch.pyd").read_bytes()
    assert b"PyInit_launch" in module
    assert sorted(linked_libraries(module)) == ["KERNEL32.dll", "msvcrt.dll", "python3.dll"]

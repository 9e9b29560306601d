"""The compilers that a release pins. One that is not installed comes from conda-forge."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from archkiln.compiler.toolchain import OVERRIDES, find_compiler, run_tool
from archkiln.compiler.wheel_matrix import Line, Platform
from archkiln.errors import BuildError

_PROGRAMS = {"cuda": "nvcc", "hip": "clang"}


@contextmanager
def line_compiler(line: Line) -> Iterator[None]:
    """Inside, builds and checks use this line's compiler and the tools beside it."""
    installed = find_compiler(line.backend)
    settings = {}
    if installed is None or not line.accepts(installed.version):
        program, variable = _PROGRAMS[line.backend], OVERRIDES[line.backend]
        wanted = f"{program} {'.'.join(map(str, line.compiler))}"
        need = f"the line {line.name} needs {wanted}: set {variable} to one"
        settings[variable] = str(_fetch(line.packages, need) / program)
    with _environment(settings):
        yield


@contextmanager
def platform_compiler(platform: Platform) -> Iterator[None]:
    """Inside, an extension is built against the platform's old C library."""
    need = f"a {platform.tag} wheel needs an older C library: use cibuildwheel"
    (compiler,) = _fetch(platform.packages, need).glob("*-conda-linux-gnu-g++")
    # Exceptions pass through nanobind's backend, and abort unless both share one C++ runtime. So
    # it is not linked statically, and the one function that old releases of it lack is avoided.
    flags = "-D__throw_bad_array_new_length=__throw_bad_alloc"
    with _environment({"CXX": str(compiler), "CXXFLAGS": flags, "LDFLAGS": ""}):
        yield


def _fetch(packages: tuple[str, ...], need: str) -> Path:
    """The folder of the packages' programs."""
    name = sha256(" ".join(packages).encode()).hexdigest()[:12]
    # Not in the project, whose path may hold spaces that conda's g++ cannot take.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "archkiln" / "toolchains" / name
    complete = prefix / "complete"
    if not complete.is_file():
        if not packages:
            raise BuildError(f"{need}, or list its conda-forge `packages` in the matrix")
        if not shutil.which("micromamba"):
            raise BuildError(f"{need}, or install micromamba, which then fetches it")
        print(f"archkiln: fetching {', '.join(packages)} into {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        run_tool(
            "micromamba", "create", "--quiet", "--yes", "--prefix", prefix,
            "--override-channels", "--channel", "conda-forge", *packages,
        )  # fmt: skip
        complete.touch()
    return prefix / "bin"


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)

"""Find the vendors' compilers and binary tools."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

from archkiln.errors import BuildError

OVERRIDES = {"cuda": "ARCHKILN_NVCC", "hip": "ARCHKILN_CLANG"}
INSTALL_HINTS = {
    "cuda": "install the CUDA toolkit or NVIDIA's nvidia-cuda-nvcc package, or set ARCHKILN_NVCC",
    "hip": "install clang-22 and lld-22, or set ARCHKILN_CLANG",
}
_COMPILER_NAMES = {"cuda": "nvcc", "hip": "clang with ld.lld"}
_OPTION_VARIABLES = (
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "CCC_OVERRIDE_OPTIONS",
)
_CLANG_RELEASES = range(30, 16, -1)

Version = tuple[int, ...]


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: Version
    identity: str = ""  # differs after an upgrade in place, and with the options of the environment

    @property
    def header_folders(self) -> list[Path]:
        """Those of its own headers, and of the system's."""
        homes = (self.path.parent.parent, Path("/usr"))
        return [home / name for home in homes for name in ("include", "lib", "targets")]

    def beside(self, tool: str) -> Path | None:
        return _first_program(tool, [self.path.parent])

    def __str__(self) -> str:
        return f"{self.path.name} {'.'.join(map(str, self.version))}"


def run_tool(*command: str | Path, cwd: str | None = None) -> str:
    """The output of a tool that must succeed."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise BuildError(f"{Path(command[0]).name} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def find_compiler(backend: str) -> Compiler | None:
    return _find_compiler(backend, os.environ.get(OVERRIDES[backend]))


@cache
def _find_compiler(backend: str, override: str | None) -> Compiler | None:
    if override:
        path = shutil.which(override)
        if path is None:
            raise BuildError(f"{OVERRIDES[backend]} is {override!r}, which is not a program")
        return _identify(Path(path))
    if backend == "cuda":
        nvcc = _first_program("nvcc", _cuda_folders())
        return _identify(nvcc) if nvcc else None
    rocm = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin")]
    for name in [*(f"clang-{release}" for release in _CLANG_RELEASES), "amdclang", "clang"]:
        if clang := _first_program(name, [*_path_folders(), *rocm]):
            found = _identify(clang)
            if found.beside("ld.lld"):
                return found
    return None


def missing_compiler(backend: str) -> str:
    return f"no {_COMPILER_NAMES[backend]} found; {INSTALL_HINTS[backend]}"


def llvm_tool(name: str) -> Path:
    """A tool of the LLVM release that compiles for AMD."""
    clang = find_compiler("hip")
    if clang is None:
        raise BuildError(missing_compiler("hip"))
    if tool := clang.beside(name):
        return tool
    raise BuildError(f"no {name} beside {clang.path}; install llvm-{clang.version[0]}")


def cuda_tool(name: str) -> Path:
    nvcc = find_compiler("cuda")
    if tool := _first_program(name, [*([nvcc.path.parent] if nvcc else []), *_cuda_folders()]):
        return tool
    raise BuildError(f"no {name} found; install the CUDA toolkit or the nvidia-cuda-{name} package")


def _identify(path: Path) -> Compiler:
    banner = run_tool(path, "--version")
    version = re.search(r"(?:release|clang version) (\d+)\.(\d+)", banner)
    if version is None:
        raise BuildError(f"{path} is neither nvcc nor clang: it says {banner[:80]!r}")
    # clang's own tools lie beside the real program, and not beside a link to it.
    installed = re.search(r"InstalledDir: (.+)", banner)
    real = _first_program("clang", [Path(installed[1].strip())]) if installed else None
    settings = [banner, *(os.environ.get(name, "") for name in _OPTION_VARIABLES)]
    identity = sha256(ascii(settings).encode()).hexdigest()[:16]
    return Compiler(real or path, (int(version[1]), int(version[2])), identity)


def _path_folders() -> list[Path]:
    return [Path(folder) for folder in os.get_exec_path()]


def _cuda_folders() -> list[Path]:
    # pip's build isolation takes the environment's own packages off sys.path.
    sites = [*sys.path, sysconfig.get_path("purelib"), site.getusersitepackages()]
    packaged = [folder for root in sites for folder in sorted(Path(root).glob("nvidia/cu*/bin"))]
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return [
        *packaged,
        *(Path(home, "bin") for home in homes),
        Path("/usr/local/cuda/bin"),
        *_path_folders(),
    ]


def _first_program(name: str, folders: Iterable[Path]) -> Path | None:
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None

"""Compiles and verifies candidates, each alone, into a cache that another machine can use."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from archkiln.compiler.binaries import read_kernels
from archkiln.compiler.emit.commands import compile_command, link_command
from archkiln.compiler.emit.device import args_header, unit_source
from archkiln.compiler.matrix import Matrix, Target
from archkiln.compiler.origin import changed_file, portable_reads
from archkiln.compiler.plan import Instance
from archkiln.compiler.reads import listed_in
from archkiln.compiler.toolchain import (
    Compiler,
    cuda_tool,
    find_compiler,
    llvm_tool,
    missing_compiler,
    run_tool,
)
from archkiln.compiler.verify import kernel_faults
from archkiln.errors import BuildError
from archkiln.runtime.bundle import write_bundle

_PATIENCE = 10  # times a unit's budget: it is wall time, on a machine that may be busy


@dataclass(frozen=True)
class Image:
    """Machine code as a driver takes it, or why there is none."""

    compiler: str
    problem: str
    code: bytes

    @property
    def digest(self) -> str:
        return sha256(self.code).hexdigest()[:16]


class ImageCache:
    def __init__(self, folder: Path, op: Path, include: Path, matrix: Matrix, target: Target):
        self._project = matrix.path.parent.resolve()
        self._folder, self._include = folder.resolve() / target.name, include.resolve()
        self._matrix, self._target = matrix, target
        self._compiler = find_compiler(target.backend)
        if self._compiler:
            # Found now, since a missing tool is no fault of a candidate.
            llvm_tool("llvm-objdump") if target.backend == "hip" else cuda_tool("nvdisasm")
        files = [*op.parent.rglob("[!.]*"), *(include / "device").rglob("[!.]*")]
        headers = [file for file in files if file.is_file() and file.suffix != ".toml"]
        texts = sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in headers)
        settings = (target.arch, target.features, target.limits, matrix.toolchains[target.backend])
        self._sources = sha256(b"".join([repr(settings).encode(), *texts])).hexdigest()

    def get(self, instance: Instance) -> Image:
        build = instance.builds[self._target.name]
        inputs = (self._sources, args_header(instance.kernel), unit_source(instance), build)
        path = self._folder / f"{instance.name}-{sha256(repr(inputs).encode()).hexdigest()[:16]}"
        if image := self._kept(path):
            return image
        if self._compiler is None:
            cause = missing_compiler(self._target.backend)
            raise BuildError(f"{instance.name} is not in {self._folder}, and {cause}")
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            start = time.time_ns()
            try:
                image = self._compile(instance, self._compiler, Path(scratch))
            except subprocess.TimeoutExpired as slow:
                # Not kept, since the machine may only have been busy.
                return Image(str(self._compiler), f"takes over {slow.timeout:g} s to compile", b"")
            depfile = Path(scratch, "unit.o.d")
            reads = listed_in(depfile, scratch, start) if depfile.is_file() else {}
            supplied = [Path(scratch), self._include / "device", *self._compiler.header_folders]
            reads = portable_reads(reads, self._project, supplied)
            record = json.dumps([image.compiler, image.problem, reads, image.digest])
            (whole := Path(scratch, "entry")).write_bytes(record.encode() + b"\n" + image.code)
            whole.replace(path)
        return image

    def _kept(self, path: Path) -> Image | None:
        """The entry, if it is whole and today's compiler and headers would make it again."""
        try:
            heading, _, code = path.read_bytes().partition(b"\n")
            compiler, problem, reads, digest = json.loads(heading)
        except (OSError, ValueError, RecursionError):
            return None
        image = Image(compiler, problem, code)
        if image.digest != digest or changed_file(reads, self._project):
            return None
        # A compiler that missed a header has not said what it read.
        return image if not self._compiler or (reads and compiler == str(self._compiler)) else None

    def _compile(self, instance: Instance, compiler: Compiler, scratch: Path) -> Image:
        target = self._target
        (scratch / "args").mkdir()
        (scratch / f"args/{instance.kernel.name}.h").write_text(args_header(instance.kernel))
        (scratch / "unit.cu").write_text(unit_source(instance))
        folders = [scratch, self._include, instance.schedule.header.parent.resolve()]
        command = compile_command(self._matrix, instance, target, compiler, Path("unit.o"))
        done = subprocess.run(
            [*command, "unit.cu"],
            cwd=scratch,
            env=os.environ | {"CPATH": os.pathsep.join(map(str, folders))},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE * self._matrix.unit_seconds,
        )
        # A compiler that was interrupted or killed has said nothing that is worth keeping.
        if done.returncode != 0:
            said = done.stderr + done.stdout
            errors = [line for line in said.splitlines() if "error" in line or "fatal" in line]
            if done.returncode < 0 or not errors or "signal" in said:
                raise BuildError(f"{compiler} ended with status {done.returncode}: {said.strip()}")
            problem = errors[0].partition("error: ")[2] or errors[0]
            return Image(str(compiler), f"does not compile: {problem}", b"")

        if target.backend == "hip":
            run_tool(*link_command(target, compiler, scratch / "unit.bin", scratch / "unit.o"))
        code = (scratch / ("unit.bin" if target.backend == "hip" else "unit.o")).read_bytes()
        kernel = read_kernels(target.backend, code)[instance.name]
        if faults := kernel_faults(kernel, vars(instance.builds[target.name]), vars(target.limits)):
            return Image(str(compiler), faults[0], b"")
        image = write_bundle({target.arch: code}) if target.backend == "hip" else code
        return Image(str(compiler), "", image)

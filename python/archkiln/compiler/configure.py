"""Write everything that CMake builds from. An unchanged file keeps its date, so Ninja skips it."""

import json
import sys
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from archkiln.compiler import jobs
from archkiln.compiler.emit.commands import cmake_source
from archkiln.compiler.emit.device import args_header, unit_source
from archkiln.compiler.emit.host import module_source
from archkiln.compiler.emit.manifest import planned_manifest
from archkiln.compiler.emit.signatures import stub_source
from archkiln.compiler.matrix import Matrix
from archkiln.compiler.origin import (
    commit_of,
    compiler_files,
    find_prebuilt,
    remove_stale_objects,
    source_digest,
)
from archkiln.compiler.pack import ORIGIN_FILE, PLAN_FILE
from archkiln.compiler.plan import STAMP_FILE, declaration_files, load_project, make_plan
from archkiln.compiler.selection import Selection, by_reason, select
from archkiln.errors import BuildError


@dataclass(frozen=True)
class Options:
    """CMake's ARCHKILN_ variables, in lower case."""

    targets: str
    ops: str
    cross_run: str
    jobs: str
    line: str  # compile this line's images, and no extension
    wheel: str  # build this wheel of the matrix ...
    images: str  # ... from the images under this folder


def configure(kiln: Path, project: Path, include: Path, package: str, **typed: str) -> None:
    options = Options(**typed)
    matrix, launches = load_project(project)
    origin: dict[str, Any] = {"sources": source_digest(project, include), "prebuilt": {}}
    if options.wheel or options.images:
        chosen = _packaging(matrix, options, project, origin)
    else:
        chosen = _compiling(matrix, options, project, origin)
    # The digest covers the device headers, and the line pins its compiler's.
    pinned = [folder for found in chosen.compilers.values() for folder in found.header_folders]
    origin["folders"] = [str(folder) for folder in (project, kiln, include / "device", *pinned)]
    if options.jobs and not (options.jobs.isdecimal() and int(options.jobs) > 0):
        raise BuildError(f"the job count must be a positive integer, not {options.jobs!r}")
    job_mib = max(matrix.toolchains[target.backend].job_mib for target in chosen.targets)
    count = int(options.jobs or jobs.job_count(jobs.usable_cores(), jobs.usable_memory(), job_mib))

    names = ", ".join(target.name for target in chosen.targets)
    print(f"archkiln: building {names}, {count} at a time", file=sys.stderr)
    for line in by_reason(chosen.left_out):
        print(f"archkiln: left out {line}", file=sys.stderr)
    _write(kiln, {ORIGIN_FILE: json.dumps(origin)})
    remove_stale_objects(kiln)

    # Planning takes seconds, and a build with nothing to do should not.
    sources = [path.read_bytes() for path in [*declaration_files(project), *compiler_files()]]
    settings = repr((kiln, project, include, package, options, count, chosen, sys.executable))
    inputs = sha256(b"".join([settings.encode(), *sources])).hexdigest()
    stamp = kiln / STAMP_FILE
    if not stamp.is_file() or stamp.read_text() != inputs:
        stamp.unlink(missing_ok=True)
        plan = make_plan(matrix, launches, chosen.targets, options.ops)
        files = {
            **{f"args/{kernel.name}.h": args_header(kernel) for kernel in plan.kernels},
            **{f"units/{instance.name}.cu": unit_source(instance) for instance in plan.instances},
            "launch.cpp": module_source(plan, package),
            "launch.pyi": stub_source(plan),
            "units.cmake": cmake_source(plan, kiln, include, chosen.compilers, count),
            PLAN_FILE: json.dumps(planned_manifest(plan, chosen.left_out, bool(options.cross_run))),
        }
        _write(kiln, files)
    stamp.write_text(inputs)


def _compiling(
    matrix: Matrix, options: Options, project: Path, origin: dict[str, Any]
) -> Selection:
    chosen = select(matrix, options.targets, options.cross_run)
    line = matrix.release.line(options.line) if options.line else None
    for backend, compiler in chosen.compilers.items():
        if line and not (backend == line.backend and line.accepts(compiler.version)):
            raise BuildError(f"the line {line.name} is not compiled with {compiler}")
    compilers = {backend: str(compiler) for backend, compiler in chosen.compilers.items()}
    origin |= {"commit": commit_of(project), "compilers": compilers, "wheel": None}
    origin["line"] = line and line.name
    return chosen


def _packaging(
    matrix: Matrix, options: Options, project: Path, origin: dict[str, Any]
) -> Selection:
    if not (options.wheel and options.images):
        raise BuildError("set ARCHKILN_WHEEL and ARCHKILN_IMAGES together, or neither")
    if options.targets or options.ops or options.cross_run or options.line:
        raise BuildError("the matrix says what a wheel holds: leave out the targets and ops")
    wheel = matrix.release.wheel(options.wheel)
    targets = matrix.targets_of(*wheel.lines)
    found = find_prebuilt(project, project / options.images, wheel, targets, origin["sources"])
    origin |= {
        "prebuilt": {name: str(manifest.folder) for name, manifest in found.items()},
        "commit": found[targets[0].name].data["commit"],
        "compilers": {t.backend: found[t.name].data["compilers"][t.backend] for t in targets},
        "wheel": {"name": wheel.name, "label": wheel.label, "max_bytes": wheel.max_bytes},
        "line": None,
    }
    absent = [name for name in matrix.targets if name not in found]
    return Selection(targets, {}, dict.fromkeys(absent, f"not in the {wheel.name} wheel"))


def _write(kiln: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        path = kiln / name
        if not path.is_file() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())

"""What objects and images were made from, so that only those of today's sources are packed."""

import json
import os
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from pathlib import Path

from archkiln.compiler.matrix import MATRIX_FILE, Target
from archkiln.compiler.plan import OPS_FOLDER
from archkiln.compiler.reads import RECORD_SUFFIX, Reads, digest_of
from archkiln.compiler.toolchain import run_tool
from archkiln.compiler.wheel_matrix import Wheel
from archkiln.errors import BuildError
from archkiln.runtime.manifest import MANIFEST_FILE, Manifest


def compiler_files() -> list[Path]:
    """The Python that decides what is generated."""
    here = Path(__file__).parent
    others = ("expressions.py", "names.py", "runtime/bundle.py", "runtime/manifest.py")
    return [*(here.parent / name for name in others), *_files(here, "*.py")]


def source_digest(project: Path, include: Path) -> str:
    """The same for a checkout with either line ending."""
    files = [project / MATRIX_FILE, *_files(project / OPS_FOLDER), *_files(include / "device")]
    return sha256("".join(map(digest_of, [*files, *compiler_files()])).encode()).hexdigest()


def reads_of(unit: Path) -> Reads:
    """What the compiler read for an object. Nothing, if it did not finish."""
    try:
        reads: Reads = json.loads(unit.with_name(unit.name + RECORD_SUFFIX).read_bytes())
    except (OSError, ValueError):
        return {}
    return reads


def remove_stale_objects(kiln: Path) -> None:
    """Ninja goes by dates, and would keep them."""
    today = cache(digest_of)
    for unit in kiln.glob("objects/*/*.o"):
        reads = reads_of(unit)
        if not reads or any(today(path) != digest for path, digest in reads.items()):
            unit.unlink()


def portable_reads(reads: Reads, project: Path, supplied: Iterable[Path]) -> Reads:
    """By their paths from the project, without what a `supplied` folder holds."""
    home = project.resolve()
    roots = {home, *(folder.resolve() for folder in supplied)}
    portable = {}
    for path, digest in reads.items():
        real, plain = Path(path).resolve(), Path(os.path.normpath(path))
        # A project may hold its compiler, so the nearest root decides.
        if next((folder for folder in real.parents if folder in roots), home) == home:
            # A link in the project keeps its own name, since it may be pointed elsewhere.
            named = plain.is_relative_to(project) and plain.resolve() == real
            name = plain.relative_to(project) if named else Path(os.path.relpath(real, home))
            portable[name.as_posix()] = digest
    return dict(sorted(portable.items()))


def changed_file(portable: Reads, project: Path) -> str:
    """One that is not as it was read, or "". Another machine may lack what is not the project's."""
    for name, digest in portable.items():
        foreign = name.startswith("../") or "/site-packages/" in name
        if digest_of(project / name) not in (digest, *([""] if foreign else [])):
            return name
    return ""


def commit_of(project: Path) -> str:
    try:
        return run_tool(
            "git", "-C", project, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"
        ).strip()
    except (BuildError, OSError):
        return "no commit"


def find_prebuilt(
    project: Path, folder: Path, wheel: Wheel, targets: list[Target], digest: str
) -> dict[str, Manifest]:
    """For each target of a wheel, the images under a folder that hold it."""
    manifests = [Manifest(file.parent) for file in sorted(folder.rglob(MANIFEST_FILE))]
    lines = {line.backend: line.name for line in wheel.lines}
    found = {}
    for target in targets:
        line = lines[target.backend]
        holding = [
            manifest
            for manifest in manifests
            if manifest.data["line"] == line
            and any(built["name"] == target.name for built in manifest.targets)
        ]
        alike = [manifest for manifest in holding if manifest.data["sources"] == digest]
        changes = [changed_file(manifest.data["read"], project) for manifest in alike]
        if all(changes):
            cause = "were compiled from other sources" if holding else "are missing"
            cause += f": {changes[0]} has changed" if changes else ""
            raise BuildError(
                f"the {line} images for {target.name} under {folder} {cause}. "
                f"Run `archkiln images --line {line} --targets {target.name}`."
            )
        found[target.name] = alike[changes.index("")]
    return found


def _files(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    # As text, since paths sort differently on Windows.
    return sorted(filter(Path.is_file, folder.rglob(pattern)), key=Path.as_posix)

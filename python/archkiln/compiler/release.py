"""The steps of a release: images once for each line, then a wheel around them."""

import platform
import shutil
import sys
import tempfile
from pathlib import Path

from archkiln.compiler.build import build_wheel
from archkiln.compiler.matrix import Matrix, Target
from archkiln.compiler.pinned import line_compiler, platform_compiler
from archkiln.compiler.verify import verify
from archkiln.compiler.wheel_checks import open_wheel, verify_wheel
from archkiln.compiler.wheel_matrix import Line, Platform, Wheel
from archkiln.errors import BuildError, DeclarationError
from archkiln.runtime.manifest import MANIFEST_FILE, Manifest

IMAGES_FOLDER = Path("build", "images")
_ABI = "cp310-abi3"


def compile_images(
    project: Path, matrix: Matrix, line: Line, targets: list[Target], out: Path, jobs: str = ""
) -> Path:
    """Leaves a new folder under `out`, and only if every kernel in it passed."""
    possible = [target.name for target in matrix.targets_of(line)]
    names = [target.name for target in targets]
    if impossible := [name for name in names if name not in possible]:
        raise DeclarationError(
            f"the line {line.name} does not build {impossible[0]}. It builds {', '.join(possible)}."
        )
    name = line.name if names == possible else "-".join([line.name, *names])
    options = {"LINE": line.name, "TARGETS": " ".join(names), "JOBS": jobs}
    with line_compiler(line), tempfile.TemporaryDirectory() as staging:
        built = build_wheel(project, Path("build", f"line-{name}"), options, Path(staging))
        with open_wheel(built) as (_, manifest):
            print(f"archkiln: verifying {name}", file=sys.stderr)
            _insist(verify(manifest, unread=_already_verified(manifest, out / name)).problems)
            shutil.rmtree(out / name, ignore_errors=True)
            (out / name).mkdir(parents=True)
            # The manifest comes last, so that an interrupted copy is not taken for images.
            files = {file.name for file in manifest.folder.iterdir()} - {MANIFEST_FILE}
            for file in [*files, MANIFEST_FILE]:
                (out / name / file).write_bytes((manifest.folder / file).read_bytes())
    return out / name


def package_wheel(project: Path, wheel: Wheel, host: Platform, images: Path, out: Path) -> Path:
    """Leaves a wheel in `out` only if it passed."""
    options = {"WHEEL": wheel.name, "IMAGES": str(images.absolute())}
    folder = Path("build", f"wheel-{wheel.name}")
    with platform_compiler(host), tempfile.TemporaryDirectory() as staging:
        built = build_wheel(project, folder, options, Path(staging), f"{_ABI}-{host.tag}")
        _insist(verify_wheel(built, disassemble=False).problems)
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(built, out / built.name))


def host_platform(matrix: Matrix) -> Platform:
    for host in matrix.release.platforms.values():
        family, machine = "manylinux" in host.tag, host.tag.endswith(platform.machine())
        if sys.platform == "linux" and family and machine:
            return host
    raise BuildError(
        f"{matrix.path} has no manylinux platform for this machine ({sys.platform}, "
        f"{platform.machine()}). Add one under `platforms`, or use cibuildwheel."
    )


def _already_verified(manifest: Manifest, folder: Path) -> list[str]:
    """The ops whose code and plan are those of the images in the folder."""
    if not (folder / MANIFEST_FILE).is_file():
        return []

    def facts(of: Manifest, op: str) -> object:
        builds = [(i["name"], i["builds"]) for i in of.data["instances"] if i["op"] == op]
        return of.targets, of.data["images"].get(op), builds

    earlier = Manifest(folder)
    return [op for op in manifest.data["ops"] if facts(manifest, op) == facts(earlier, op)]


def _insist(problems: list[str]) -> None:
    if problems:
        raise BuildError("\n".join(["verification failed:", *problems]))

"""What images were made from, so that those compiled elsewhere are packed only with their like."""

from hashlib import sha256
from pathlib import Path

from archkiln.compiler.matrix import MATRIX_FILE, Target
from archkiln.compiler.plan import OPS_FOLDER
from archkiln.compiler.toolchain import run_tool
from archkiln.compiler.wheel_matrix import Wheel
from archkiln.errors import BuildError
from archkiln.runtime.manifest import MANIFEST_FILE, Manifest


def compiler_files() -> list[Path]:
    """The Python that decides what is generated."""
    here = Path(__file__).parent
    return [here.with_name("expressions.py"), *_files(here, "*.py")]


def source_digest(project: Path, include: Path) -> str:
    """The same for a checkout with either line ending."""
    files = [project / MATRIX_FILE, *_files(project / OPS_FOLDER), *_files(include / "device")]
    digest = sha256()
    for file in [*files, *compiler_files()]:
        digest.update(sha256(file.read_bytes().replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()


def commit_of(project: Path) -> str:
    try:
        return run_tool(
            "git", "-C", project, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"
        ).strip()
    except (BuildError, OSError):
        return "no commit"


def find_prebuilt(
    folder: Path, wheel: Wheel, targets: list[Target], digest: str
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
        current = [manifest for manifest in holding if manifest.data["sources"] == digest]
        if not current:
            cause = "were compiled from other sources" if holding else "are missing"
            raise BuildError(
                f"the {line} images for {target.name} under {folder} {cause}. "
                f"Run `archkiln images --line {line} --targets {target.name}`."
            )
        found[target.name] = current[0]
    return found


def _files(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    # As text, since paths sort differently on Windows.
    return sorted(filter(Path.is_file, folder.rglob(pattern)), key=Path.as_posix)

"""Write a small working project: a matrix, one op with its reference and test, and workflows."""

import argparse
import keyword
import re
import sys
from importlib import metadata
from pathlib import Path

from archkiln.commands.output import Outcome
from archkiln.errors import ArchkilnError

# What the template calls itself, and the release of archkiln that it asks for.
_PACKAGE, _DISTRIBUTION, _VERSION = "my_kernels", "my-kernels", "0.0.0"
_TAKEN = {*sys.stdlib_module_names, "archkiln", "nanobind", "numpy", "pytest", "tests", "torch"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="NAME", help="the folder to write")


def run(options: argparse.Namespace) -> Outcome:
    folder: Path = options.folder
    name = folder.resolve().name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise ArchkilnError(
            f"{name!r} cannot name a package. Use ASCII letters and digits, starting with a "
            "letter, with single hyphens or underscores between words."
        )
    package = name.lower().replace("-", "_")
    if keyword.iskeyword(package) or package in _TAKEN:
        raise ArchkilnError(f"Python already uses the name {package!r}. Choose another.")
    if folder.exists() and any(entry.name != ".git" for entry in folder.iterdir()):
        raise ArchkilnError(f"{folder} is not empty. Choose another name.")

    template = Path(__file__).parents[1] / "share" / "template"
    if not template.is_dir():
        raise ArchkilnError("a new project builds against an installed archkiln: install it first")
    words = {
        _PACKAGE: package,
        _DISTRIBUTION: package.replace("_", "-"),
        _VERSION: metadata.version("archkiln").partition("+")[0],
    }

    def filled(text: str) -> str:
        return re.sub("|".join(map(re.escape, words)), lambda found: words[found[0]], text)

    written = []
    for source in sorted(template.rglob("*")):
        if source.is_file() and "__pycache__" not in source.parts:
            written.append(filled(source.relative_to(template).as_posix()))
            path = folder / written[-1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(filled(source.read_text(encoding="utf-8")).encode())
    text = f"wrote {len(written)} files to {folder}. Its README.md has the next steps."
    return Outcome({"folder": str(folder), "package": package, "files": written}, text)

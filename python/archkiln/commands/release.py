"""Make the matrix's Linux wheels, the source archive and the indexes, with no container."""

import argparse
from pathlib import Path

from archkiln.commands import options as shared
from archkiln.commands.output import Outcome, table
from archkiln.errors import DeclarationError
from archkiln.names import split_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="*", metavar="WHEEL", help="such as cu12 (default: all)")
    shared.add(parser, "project", "jobs")
    parser.add_argument("--images", type=Path, help="what `archkiln images` made (default: run it)")
    parser.add_argument("--out", type=Path, help="default: PROJECT/dist/release")


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler import release
    from archkiln.compiler.build import build_sdist
    from archkiln.compiler.index import write_indexes
    from archkiln.compiler.plan import load_project

    project = options.project
    matrix, _ = load_project(project)
    names = split_list(options.wheels) or matrix.release.wheels
    if not names:
        raise DeclarationError(f"{matrix.path}: wheels: missing. Declare lines and wheels there.")
    wheels = list(dict.fromkeys(map(matrix.release.wheel, names)))
    host = release.host_platform(matrix)
    out = options.out or project / "dist" / "release"
    images = options.images or project / release.IMAGES_FOLDER
    if not options.images:
        for line in dict.fromkeys(line for wheel in wheels for line in wheel.lines):
            targets = matrix.targets_of(line)
            release.compile_images(project, matrix, line, targets, images, options.jobs)
    files = [release.package_wheel(project, wheel, host, images, out) for wheel in wheels]
    files.append(build_sdist(project, out))
    write_indexes(out, out / "index")
    sizes = {str(file): file.stat().st_size for file in files}
    text = f"{table(('file', 'bytes'), sizes.items())}\nindexes: {out / 'index'}"
    return Outcome({"files": sizes, "index": str(out / "index")}, text)

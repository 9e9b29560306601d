"""Compile and verify one line's device images, for every platform's wheels."""

import argparse
from pathlib import Path

from archkiln.commands import options as shared
from archkiln.commands.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--line", required=True, help="a line of the matrix, such as cu12")
    shared.add(parser, "project", "targets", "jobs")
    parser.add_argument("--out", type=Path, help="default: PROJECT/build/images")


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.plan import load_project
    from archkiln.compiler.release import IMAGES_FOLDER, compile_images

    matrix, _ = load_project(options.project)
    line = matrix.release.line(options.line)
    targets = matrix.select(options.targets) or matrix.targets_of(line)
    out = options.out or options.project / IMAGES_FOLDER
    folder = compile_images(options.project, matrix, line, targets, out, options.jobs)
    names = [target.name for target in targets]
    data = {"folder": str(folder), "line": line.name, "targets": names}
    return Outcome(data, f"{folder}: {', '.join(names)} verified")

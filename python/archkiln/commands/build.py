"""Compile the matrix, or a part of it, into a wheel."""

import argparse
import time
from pathlib import Path

from archkiln.commands import options as shared
from archkiln.commands import plan
from archkiln.commands.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    plan.add_arguments(parser)
    shared.add(parser, "jobs")
    parser.add_argument("--out", type=Path, help="the wheel's folder (default: PROJECT/dist)")


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.build import build_wheel
    from archkiln.compiler.plan import (
        STAMP_FILE,
        declaration_files,
        load_project,
        make_plan,
        select_ops,
    )
    from archkiln.compiler.selection import select

    start, project, targets = time.monotonic(), options.project, " ".join(options.targets)
    matrix, launches = load_project(project)
    chosen = select(matrix, targets, options.cross_run)
    ops = select_ops(launches, " ".join(options.ops))
    # Each selection has a folder, so that building one never makes Ninja forget another.
    parts = ["cross"] if options.cross_run else []
    whole = chosen.targets == matrix.select("all")
    parts += ["all"] if whole else [target.name for target in chosen.targets]
    parts += [] if ops == select_ops(launches, "all") else ops
    folder = Path("build", "-".join(parts)[:200])

    # CMake plans too, but an error found here is the last thing printed.
    stamp = project / folder / "kiln" / STAMP_FILE
    edited = max(path.stat().st_mtime for path in declaration_files(project))
    if not stamp.is_file() or stamp.stat().st_mtime <= edited:
        make_plan(matrix, launches, chosen.targets, " ".join(ops))

    defines = {
        "TARGETS": targets,
        "OPS": " ".join(ops),
        "CROSS_RUN": options.cross_run,
        "JOBS": options.jobs,
    }
    wheel = build_wheel(project, folder, defines, options.out or project / "dist")
    built, seconds = [target.name for target in chosen.targets], time.monotonic() - start
    data = {
        "wheel": str(wheel),
        "bytes": wheel.stat().st_size,
        "targets": built,
        "left_out": chosen.left_out,
        "ops": ops,
        "seconds": round(seconds, 1),
    }
    return Outcome(data, f"{wheel}: {', '.join(built)} in {seconds:.1f} s")

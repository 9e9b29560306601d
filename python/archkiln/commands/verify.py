"""Check a finished wheel, and every kernel in it."""

import argparse
from dataclasses import asdict
from pathlib import Path

from archkiln.commands.output import Outcome, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "wheel",
        nargs="?",
        type=Path,
        help="a wheel or a folder of images (default: in a project, the newest wheel in dist/; "
        "elsewhere, the installed package)",
    )
    parser.add_argument(
        "--no-disassembly",
        action="store_true",
        help="check everything but the kernels' code, which needs the vendors' tools",
    )


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.matrix import MATRIX_FILE
    from archkiln.compiler.verify import verify
    from archkiln.compiler.wheel_checks import verify_wheel
    from archkiln.runtime.manifest import Manifest
    from archkiln.runtime.module import module_of

    built = list(Path("dist").glob("*.whl")) if Path(MATRIX_FILE).is_file() else []
    source = options.wheel or max(built, key=lambda wheel: wheel.stat().st_mtime, default=None)
    disassemble = not options.no_disassembly
    if source and not source.is_dir():
        report = verify_wheel(source, disassemble=disassemble)
    else:
        manifest = Manifest(source) if source else module_of().manifest
        report = verify(manifest, unread=() if disassemble else manifest.data["ops"])
        source = manifest.folder

    headings = ("op", "target", "kernels", "registers", "shared", "bytes", "compile s", "slowest s")
    rows = [
        (
            *(row.op, row.target, row.kernels, row.registers, row.shared_bytes, row.code_bytes),
            *(f"{s:.1f}" if s else "-" for s in (row.compile_seconds, row.slowest_unit_seconds)),
        )
        for row in report.rows
    ]
    kernels = sum(row.kernels for row in report.rows)
    verdict = [f"FAILED {problem}" for problem in report.problems] or [
        f"{kernels} kernels verified" if disassemble else "whole; its kernels were not read"
    ]
    text = "\n".join([str(source), *([table(headings, rows, left=2)] if rows else []), *verdict])
    return Outcome({"source": str(source), **asdict(report)}, text, ok=not report.problems)

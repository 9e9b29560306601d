"""The options that several commands take."""

import argparse
from pathlib import Path
from typing import Any

LISTED: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_OPTIONS: dict[str, dict[str, Any]] = {
    "project": {"type": Path, "default": Path(), "help": "the folder of the matrix"},
    "targets": {"metavar": "T", **LISTED, "help": "sm_90, 9.0, gfx1100, hip, all, release"},
    "ops": {"metavar": "OP", **LISTED, "help": "these, and the ops that they call"},
    "cross-run": {
        "metavar": "T",
        "default": "",
        "help": "compile this target's instances for the matrix's cross_run_host",
    },
    "jobs": {"default": "", "help": "default: what the cores and memory allow"},
}


def add(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", **_OPTIONS[name])

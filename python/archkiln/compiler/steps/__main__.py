"""What archkiln_add_module() runs. CMake starts this folder by its path, with nothing installed."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from archkiln.compiler.configure import Options, configure
from archkiln.compiler.pack import pack
from archkiln.errors import ArchkilnError

parser = argparse.ArgumentParser()
steps = parser.add_subparsers(required=True)

step = steps.add_parser("configure")
step.set_defaults(run=configure)
for name in ("kiln", "--project", "--include"):
    step.add_argument(name, type=Path)
for name in ("package", *(field.name for field in fields(Options))):
    step.add_argument(f"--{name}")

step = steps.add_parser("pack")
step.set_defaults(run=pack)
for name in ("kiln", "ninja_log"):
    step.add_argument(name, type=Path)

options = vars(parser.parse_args())
try:
    options.pop("run")(**options)
except ArchkilnError as error:
    sys.exit(f"archkiln: error: {error}")

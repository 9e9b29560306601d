"""The `archkiln` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from archkiln.commands import (
    bench,
    build,
    check,
    images,
    index,
    info,
    new,
    plan,
    release,
    tune,
    verify,
)
from archkiln.errors import ArchkilnError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="archkiln", description="Build and inspect GPU kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info, check, bench, tune, new, plan, build, verify, images, release, index):
        name = command.__name__.rpartition(".")[2]
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.add_argument("--json", action="store_true", help="print JSON")
        options.set_defaults(run=command.run)
        command.add_arguments(options)
    parsed = parser.parse_args(arguments)
    try:
        outcome = parsed.run(parsed)
    except (ArchkilnError, OSError) as error:
        print(f"archkiln: error: {error}", file=sys.stderr)
        if parsed.json:
            print(json.dumps({"error": str(error)}))
        return 2
    except KeyboardInterrupt:
        return 130
    print(json.dumps(outcome.data, indent=2) if parsed.json else outcome.text)
    return 0 if outcome.ok else 1

"""Write a static package index for each label of the wheels under a folder."""

import argparse
from pathlib import Path

from archkiln.commands.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the site's folder")
    parser.add_argument(
        "--base-url", default="", help="where the folder is served (default: copy the wheels)"
    )


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.index import write_indexes

    labels = write_indexes(options.folder, options.out, options.base_url)
    lines = [f"{options.out / label}: {', '.join(files)}" for label, files in labels.items()]
    return Outcome({"site": str(options.out), "labels": labels}, "\n".join(lines))

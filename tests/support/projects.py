"""Small projects for the compiler's tests."""

import json
import shutil
from pathlib import Path

import archkiln
from archkiln.cli import main

REPOSITORY = Path(__file__).parents[2]
TOY = Path(__file__).with_name("toy")


def toy_project(folder):
    """The real matrix with one small op, built against the installed archkiln."""
    shutil.copytree(TOY, folder)
    shutil.copy(REPOSITORY / "arch_matrix.toml", folder)
    # As projects written for the first release include it.
    package = Path(archkiln.__file__).parent / "share" / "cmake" / "archkiln-config.cmake"
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.26)\nproject(toy LANGUAGES CXX)\n"
        f"include([[{package}]])\narchkiln_add_module(PACKAGE toy)\n"
    )
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def run_json(capture, *arguments):
    """A command's exit status, its JSON, and what it wrote to standard error."""
    status = main([*map(str, arguments), "--json"])
    out, err = capture.readouterr()
    return status, json.loads(out), err

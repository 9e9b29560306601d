"""The part of arch_matrix.toml that says what a release holds: lines, wheels and platforms."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from archkiln.compiler.tables import Table
from archkiln.compiler.toolchain import Version
from archkiln.errors import DeclarationError
from archkiln.names import suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Line:
    """One release of one vendor's compiler."""

    name: str
    backend: str
    compiler: Version
    packages: tuple[str, ...]

    def builds(self, backend: str, min_compiler: Version) -> bool:
        return backend == self.backend and min_compiler[: len(self.compiler)] <= self.compiler

    def accepts(self, version: Version) -> bool:
        return version[: len(self.compiler)] == self.compiler


@dataclass(frozen=True)
class Wheel:
    name: str
    label: str  # the local part of its version, or ""
    lines: tuple[Line, ...]
    max_bytes: int


@dataclass(frozen=True)
class Platform:
    tag: str
    runner: str
    packages: tuple[str, ...]


@dataclass(frozen=True)
class WheelMatrix:
    path: Path
    lines: dict[str, Line]
    wheels: dict[str, Wheel]
    platforms: dict[str, Platform]

    def line(self, typed: str) -> Line:
        return self._named("line", typed, self.lines)

    def wheel(self, typed: str) -> Wheel:
        return self._named("wheel", typed, self.wheels)

    def _named(self, what: str, typed: str, known: Mapping[str, T]) -> T:
        if (name := typed.strip().lower().removeprefix("+")) not in known:
            hint = suggest(name, known)
            raise DeclarationError(f"unknown {what} {typed!r}: not in {self.path}. {hint}")
        return known[name]


def read_wheel_matrix(root: Table, backends: Collection[str]) -> WheelMatrix:
    lines = {}
    for name, table in root.tables("lines"):
        table.allow("backend", "compiler", "packages")
        backend = table.choice("backend", table.get("backend", str), "toolchain", backends)
        lines[name] = Line(name, backend, read_version(table, "compiler"), _packages(table))

    wheels: dict[str, Wheel] = {}
    # `default` is a fine name for a wheel, though not for anything that becomes C++.
    declared = root.table("wheels")
    for name in declared.items:
        wheel = _wheel(name, declared.table(name), lines)
        if not wheel.label and not all(other.label for other in wheels.values()):
            declared.fail(name, "only one wheel can go without a label. Label this one.")
        wheels[name] = wheel

    platforms = {}
    for tag, table in root.tables("platforms"):
        table.allow("runner", "packages")
        platforms[tag] = Platform(tag, table.get("runner", str), _packages(table))
    return WheelMatrix(root.path, lines, wheels, platforms)


def read_version(table: Table, key: str, default: str | None = None) -> Version:
    version = table.get(key, str, default)
    if not re.fullmatch(r"\d+(\.\d+)?", version):
        table.fail(key, f"{version!r} is no version. Write it like '12.8'.")
    return tuple(map(int, version.split(".")))


def _wheel(name: str, table: Table, known: dict[str, Line]) -> Wheel:
    if not re.fullmatch(r"[a-z][a-z0-9]*", name):
        table.fail("", f"{name!r} cannot label a version. Use a-z and 0-9, starting with a letter.")
    table.allow("lines", "max_bytes", "labelled")
    lines = [known[table.choice("lines", n, "line", known)] for n in table.list_of("lines", str)]
    if not lines or len({line.backend for line in lines}) < len(lines):
        table.fail("lines", "name at least one line, and at most one for each backend.")
    label = name if table.get("labelled", bool, True) else ""
    return Wheel(name, label, tuple(lines), table.positive("max_bytes"))


def _packages(table: Table) -> tuple[str, ...]:
    packages = table.list_of("packages", str, [])
    for package in packages:
        if not re.fullmatch(r"\w[\w.-]*(=[\w.*]+)?", package, re.ASCII):
            table.fail("packages", f"{package!r} is no conda package. Write it like 'clang=22'.")
    return tuple(packages)

"""arch_matrix.toml: the targets, what each can do, and the toolchains that build them."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from archkiln.compiler.tables import Table
from archkiln.compiler.toolchain import Version
from archkiln.compiler.wheel_matrix import Line, WheelMatrix, read_version, read_wheel_matrix
from archkiln.errors import DeclarationError
from archkiln.names import split_list, suggest, target_name

MATRIX_FILE = "arch_matrix.toml"
ARCH_PATTERNS = {"cuda": (r"sm_\d{2,3}[af]?", "sm_90a"), "hip": (r"gfx[0-9a-f]{3,4}", "gfx1100")}
MAX_TARGETS = 64  # the dispatch holds a set of targets in one word
_UNIT_SECONDS = 30


@dataclass(frozen=True)
class Limits:
    shared_bytes: int
    threads: int
    registers: int
    block_registers: int


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    arch: str
    features: tuple[str, ...]
    serves: tuple[str, ...]
    limits: Limits
    min_compiler: Version
    release_only: bool = False
    # In a cross-run, the features for which the compiler uses other instructions.
    substituted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Toolchain:
    flags: tuple[str, ...]
    job_mib: int


@dataclass(frozen=True)
class Matrix:
    path: Path
    features: tuple[str, ...]
    toolchains: dict[str, Toolchain]
    targets: dict[str, Target]
    cross_run_host: str
    unit_seconds: int
    release: WheelMatrix

    def select(self, typed: str | Iterable[str]) -> list[Target]:
        """The targets that a typed list names: targets, devices that they serve, or groups.

        `all` and a backend name the targets that every commit builds, and `release` adds the rest.
        """
        chosen: set[str] = set()
        for item in split_list(typed):
            name = target_name(item)
            members = {t.name for t in self.targets.values() if name in _groups(t)}
            if name not in self.targets and not members:
                hint = suggest(name, self.targets)
                raise DeclarationError(f"unknown target {item!r}: not in {self.path}. {hint}")
            chosen |= {name} if name in self.targets else members
        # A device whose own target is built needs no other to serve it.
        return [
            replace(t, serves=tuple(d for d in t.serves if d == t.name or d not in chosen))
            for t in self.targets.values()
            if t.name in chosen
        ]

    def targets_of(self, *lines: Line) -> list[Target]:
        return self.select(
            target.name
            for target in self.targets.values()
            if any(line.builds(target.backend, target.min_compiler) for line in lines)
        )

    def cross_run(self, typed: str) -> Target:
        """A target's own instances and dispatch, compiled for the host that we can run on."""
        guests = self.select(typed)
        if not self.cross_run_host:
            raise DeclarationError(f"{self.path}: cross_run_host: missing. Name a target there.")
        host = self.targets[self.cross_run_host]
        if len(guests) != 1 or guests[0].backend != host.backend:
            raise DeclarationError(f"a cross-run takes one {host.backend} target, not {typed!r}")
        lacking = tuple(name for name in guests[0].features if name not in host.features)
        return replace(guests[0], arch=host.arch, serves=host.serves, substituted=lacking)


def _groups(target: Target) -> list[str]:
    return ["release", *target.serves, *([] if target.release_only else ["all", target.backend])]


def load_matrix(path: Path) -> Matrix:
    root = Table.read(path)
    root.allow(
        "format", "cross_run_host", "budgets", "features", "toolchains", "targets",
        "lines", "wheels", "platforms",
    )  # fmt: skip
    described = root.table("features")
    features = tuple(described.identifier(name, name) for name in described.items)
    for name in features:
        described.get(name, str)

    toolchains = {}
    for backend, table in root.tables("toolchains", required=True):
        table.choice("", backend, "backend", ARCH_PATTERNS)
        table.allow("flags", "job_mib")
        toolchains[backend] = Toolchain(
            tuple(table.list_of("flags", str)), table.positive("job_mib")
        )

    targets: dict[str, Target] = {}
    for name, table in root.tables("targets", required=True):
        target = _target(name, _with_inherited(name, table, targets), features, toolchains)
        for other in targets.values():
            if shared := set(other.serves) & set(target.serves) - {name, other.name}:
                table.fail("serves", f"{other.name} serves {min(shared)} too. Leave it to one.")
        targets[name] = target
    if len(targets) > MAX_TARGETS:
        root.fail("targets", f"{len(targets)} targets are more than the limit of {MAX_TARGETS}.")

    if host := target_name(root.get("cross_run_host", str, "")):
        root.choice("cross_run_host", host, "target", targets)
    budgets = root.table("budgets")
    budgets.allow("unit_seconds")
    seconds = budgets.positive("unit_seconds") if budgets.items else _UNIT_SECONDS
    release = read_wheel_matrix(root, toolchains)
    matrix = Matrix(path, features, toolchains, targets, host, seconds, release)
    for line in release.lines.values():
        if not matrix.targets_of(line):
            root.table("lines").fail(line.name, "builds no target. Add one, or remove the line.")
    return matrix


def _with_inherited(name: str, table: Table, earlier: dict[str, Target]) -> Table:
    """A target that is `like` an earlier one starts from all but its architecture."""
    if "like" not in table.items:
        return table
    model = earlier[
        table.choice("like", target_name(table.get("like", str)), "earlier target", earlier)
    ]
    inherited = {
        "backend": model.backend,
        "arch": name.replace("sm", "sm_"),
        "features": list(model.features),
        "min_compiler": ".".join(map(str, model.min_compiler)),
        "release_only": model.release_only,
    }
    limits = asdict(model.limits) | table.table("limits").items
    return Table(table.path, table.where, inherited | table.items | {"limits": limits})


def _target(
    name: str, table: Table, features: tuple[str, ...], toolchains: dict[str, Toolchain]
) -> Target:
    table.allow(
        "like", "backend", "arch", "features", "serves", "limits", "min_compiler", "release_only"
    )
    backend = table.choice("backend", table.get("backend", str), "toolchain", toolchains)
    arch = table.get("arch", str)
    pattern, example = ARCH_PATTERNS[backend]
    if not re.fullmatch(pattern, arch):
        table.fail("arch", f"{arch!r} is no {backend} architecture. Write it like {example!r}.")
    limits = table.table("limits", required=True)
    limit_names = [field.name for field in fields(Limits)]
    limits.allow(*limit_names)
    listed = table.list_of("features", str)
    return Target(
        name=name,
        backend=backend,
        arch=arch,
        features=tuple(table.choice("features", item, "feature", features) for item in listed),
        serves=tuple(map(target_name, split_list(table.list_of("serves", str, [arch])))),
        limits=Limits(*map(limits.positive, limit_names)),
        min_compiler=read_version(table, "min_compiler", "0"),
        release_only=table.get("release_only", bool, False),
    )

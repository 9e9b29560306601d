"""tuned/*.toml: the schedules that `archkiln tune` found, and the calls that each takes over."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from archkiln.compiler.matrix import Matrix
from archkiln.compiler.model import Kernel, Replacement, Schedule
from archkiln.compiler.tables import Scope, Table
from archkiln.errors import DeclarationError
from archkiln.expressions import Expression, all_of
from archkiln.names import target_name

TUNED_FOLDER = "tuned"


@dataclass(frozen=True)
class TunedFile:
    table: Table
    target: str
    units: int  # it serves the cards with this many processors, or all if 0

    @property
    def op(self) -> str:
        return self.table.path.parents[1].name


def tuned_paths(ops_folder: Path) -> list[Path]:
    return sorted(ops_folder.glob(f"*/{TUNED_FOLDER}/[!.]*.toml"))


def read_tuned(tables: Sequence[Table], matrix: Matrix) -> list[TunedFile]:
    """Those for one card come before those for a whole target, and so take precedence."""
    files: dict[tuple[str, str, int], TunedFile] = {}
    for table in tables:
        with explaining_misfit():
            table.allow("format", "target", "units", "kernels", "runs")
            list(table.tables("runs"))
            target = target_name(table.get("target", str))
            units = table.positive("units") if "units" in table.items else 0
            file = TunedFile(table, table.choice("target", target, "target", matrix.targets), units)
        if (first := files.setdefault((file.op, target, units), file)) is not file:
            table.fail("target", f"{first.table.path.name} is for the same cards. Delete one.")
    return sorted(files.values(), key=lambda file: not file.units)


@contextmanager
def explaining_misfit() -> Iterator[None]:
    try:
        yield
    except DeclarationError as error:
        raise DeclarationError(
            f"{error}\nThis tuned file does not fit its op. Mend it, delete it, or replace it with "
            "`archkiln tune OP --fresh`."
        ) from None


def with_tuning(kernel: Kernel, scope: Scope, files: Sequence[TunedFile]) -> Kernel:
    declared = {schedule.name: schedule for schedule in kernel.schedules}
    added: dict[str, Schedule] = {}
    replacements = []
    for file in files:
        with explaining_misfit():
            table = file.table.table("kernels").table(kernel.name)
            table.allow("schedules", "rules")
            own = dict(table.tables("schedules"))
            for name, entry in own.items():
                if name in declared:
                    entry.fail("", "op.toml has a schedule of this name. Rename one.")
                for key in entry.items.keys() & {"when", "needs", "targets"}:
                    entry.fail(key, "only rules choose a tuned schedule. Remove it.")
                schedule = replace(
                    kernel.read_schedule(name, entry), when=Expression(0), tuned=True
                )
                first = added.setdefault(name, schedule)
                if (first.variant, first.parameters) != (schedule.variant, schedule.parameters):
                    entry.fail("", f"{first.where} has this name and other values. Rename one.")
            for index, items in enumerate(table.list_of("rules", dict, [])):
                rule = Table(table.path, f"{table.key_path('rules')}[{index}]", items)
                usable = declared | {name: added[name] for name in own}
                replacements.append(_replacement(rule, file, scope, declared, usable))
    schedules = (*kernel.schedules, *added.values())
    return replace(kernel, schedules=schedules, replacements=tuple(replacements))


def _replacement(
    rule: Table,
    file: TunedFile,
    scope: Scope,
    declared: dict[str, Schedule],
    usable: dict[str, Schedule],
) -> Replacement:
    rule.allow("replace", "use", "when", "max_cost_percent", "run", "images", "times")
    # Only tuning reads the evidence, when it writes the file again.
    rule.get("run", str, ""), rule.table("images"), rule.list_of("times", dict, [])
    old = declared[rule.choice("replace", rule.get("replace", str), "schedule", declared)]
    new = usable[rule.choice("use", rule.get("use", str), "schedule", usable)]
    percent = rule.positive("max_cost_percent") if "max_cost_percent" in rule.items else 0
    if percent and not (old.cost and new.cost):
        rule.fail("max_cost_percent", f"{old.name} and {new.name} need a `cost` each.")
    when = rule.expression("when", {**scope, "units": None})
    if file.units:
        when = all_of(Expression(f"units == {file.units}"), when)
    return Replacement(f"{rule.path}: {rule.where}", file.target, old.name, new.name, when, percent)

"""op.toml: the kernels of one op, and the calls that chain kernels."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path

from archkiln.compiler.arguments import (
    pointer_rules,
    range_rules,
    read_arguments,
    read_rules,
    with_arguments,
    with_lets,
)
from archkiln.compiler.matrix import Matrix
from archkiln.compiler.model import Argument, Kernel, Launch, Rule, Step
from archkiln.compiler.schedules import read_candidates, read_schedule, read_schedules
from archkiln.compiler.tables import Table
from archkiln.compiler.tuned import (
    TunedFile,
    explaining_misfit,
    read_tuned,
    tuned_paths,
    with_tuning,
)
from archkiln.errors import DeclarationError
from archkiln.expressions import Expression, any_of

_MOST_SCHEDULES, _MOST_INSTANCES = 256, 4096  # of one kernel


def load_ops(
    folder: Path, matrix: Matrix, tuned: Sequence[Table] | None = None
) -> dict[str, Launch]:
    """Every function of the raw API that the op files under a folder declare.

    `tuned` stands in for the tuned files that lie beside them.
    """
    ops = [_with_parts(Table.read(path)) for path in sorted(folder.glob("*/op.toml"))]
    if not ops:
        raise DeclarationError(f"{folder}: no op found. Each op is a folder with an op.toml.")
    if tuned is None:
        tuned = [Table.read(path) for path in tuned_paths(folder)]
    tunings = read_tuned(tuned, matrix)
    launches: dict[str, Launch] = {}

    def add(table: Table, launch: Launch) -> None:
        if launch.name in launches:
            table.fail("", f"the op {launches[launch.name].op} has this name too. Rename one.")
        # Python's signatures need the arguments that have defaults last.
        ordered = sorted(launch.arguments, key=lambda a: (a.default is not None, a.after_stream))
        launches[launch.name] = replace(launch, arguments=tuple(ordered))

    for files in ops:
        op = files[-1].identifier("(folder name)", files[-1].path.parent.name)
        own = [file for file in tunings if file.op == op]
        for root in files:
            bare = not (root.items.get("parts") or "calls" in root.items)
            for name, table in root.tables("kernels", required=bare):
                add(table, _kernel(name, op, table, matrix, own))
        for file in own:
            with explaining_misfit():
                file.table.table("kernels").allow(*(n for n, k in launches.items() if k.op == op))
    kernels = {name: launch.steps[0].kernel for name, launch in launches.items()}
    for root in chain(*ops):
        for name, table in root.tables("calls"):
            add(table, _call(name, root.path.parent.name, table, kernels, matrix))
    return launches


def _with_parts(root: Table) -> list[Table]:
    """The files beside an op.toml that it lists, and then itself."""
    root.allow("format", "parts", "kernels", "calls")
    beside = [path.name for path in sorted(root.path.parent.glob("*.toml")) if path != root.path]
    parts = [
        Table.read(root.path.with_name(root.choice("parts", name, "file beside it", beside)))
        for name in dict.fromkeys(root.list_of("parts", str, []))
    ]
    for part in parts:
        part.allow("format", "kernels", "calls")
    return [*parts, root]


def _kernel(name: str, op: str, table: Table, matrix: Matrix, tuned: list[TunedFile]) -> Launch:
    table.allow(
        "doc", "args", "template", "empty", "same_bits", "let", "requires", "variants", "schedules"
    )
    features = dict.fromkeys(matrix.features)
    arguments = read_arguments(table.table("args", required=True), features)
    scope = with_lets(table, with_arguments(table, features, arguments))
    axes = {argument.name: argument for argument in arguments if argument.values}
    template = [
        table.choice("template", n, "axis", axes) for n in table.list_of("template", str, [])
    ]
    empty = table.expression("empty", scope, 0)
    rules = (*range_rules(arguments), *read_rules(table, scope), *pointer_rules(arguments, empty))
    read = partial(read_schedule, table, scope, [*features, *template], matrix)
    kernel = Kernel(
        name=name,
        op=op,
        path=table.path,
        arguments=arguments,
        template=tuple(axes[axis] for axis in dict.fromkeys(template)),
        empty=empty,
        rules=rules,
        schedules=read_schedules(table, read),
        same_bits=table.get("same_bits", bool, False),
        candidates={n: read_candidates(variant, matrix) for n, variant in table.tables("variants")},
        read_schedule=read,
    )
    kernel = with_tuning(kernel, scope, tuned)
    instances = len(kernel.schedules) * prod(len(axis.values or ()) for axis in kernel.template)
    if len(kernel.schedules) > _MOST_SCHEDULES:
        table.fail("schedules", f"with the tuned ones, there are over {_MOST_SCHEDULES}.")
    if instances > _MOST_INSTANCES:
        table.fail("template", f"gives over {_MOST_INSTANCES} instances. Compile in fewer axes.")
    step = Step(kernel, {a.name: Expression(a.name) for a in arguments}, Expression(True))
    return Launch(name, op, table.get("doc", str).strip(), arguments, rules, (step,), {})


def _call(name: str, op: str, table: Table, kernels: dict[str, Kernel], matrix: Matrix) -> Launch:
    """A call's arguments are its own and those that a step leaves unbound."""
    table.allow("doc", "args", "order", "let", "requires", "workspace_bytes", "queries", "steps")
    features = dict.fromkeys(matrix.features)
    arguments = {a.name: a for a in read_arguments(table.table("args"), features)}
    step_tables = []
    for index, items in enumerate(table.list_of("steps", dict)):
        step = Table(table.path, f"{table.key_path('steps')}[{index}]", items)
        kernel = kernels[step.choice("kernel", step.get("kernel", str), "kernel", kernels)]
        step.allow("kernel", "when", *(argument.name for argument in kernel.arguments))
        step_tables.append((kernel, step))
        for argument in kernel.arguments:
            if argument.name not in items:
                arguments.setdefault(argument.name, argument)
    if not step_tables:
        table.fail("steps", "is empty. Add a step.")
    if "workspace_bytes" in table.items:
        arguments["workspace"] = Argument("workspace", "pointer", pointee="void")
    order = [
        table.choice("order", n, "argument", arguments) for n in table.list_of("order", str, [])
    ]
    arguments = {argument: arguments[argument] for argument in [*order, *arguments]}
    scope = with_lets(table, with_arguments(table, features, arguments.values()))

    steps = []
    rules = [*range_rules(arguments.values()), *read_rules(table, scope)]
    for kernel, step in step_tables:
        values = {
            a.name: step.expression(a.name, {**a.symbols, **scope})
            if a.name in step.items
            else Expression(a.name)
            for a in kernel.arguments
        }
        when = step.expression("when", scope, 1)
        steps.append(Step(kernel, values, when))
        for rule in kernel.rules:
            try:
                condition = any_of(when.negated(), rule.condition.bind(values).require_small())
                bound = Rule(_renamed(rule.reason, values), condition.require_small())
            except (ValueError, ArithmeticError) as error:
                step.fail("", f"in the rule {rule.reason!r}: {error}")
            if bound.condition.constant is None:
                rules.append(bound)
            elif not bound.condition.constant:
                step.fail("", f"can never run: {rule.reason}. Bind another value.")

    asked = table.table("queries")
    queries = {asked.identifier(key, key): asked.expression(key, scope) for key in asked.items}
    if "workspace_bytes" in table.items:
        queries["workspace_bytes"] = table.expression("workspace_bytes", scope)
    unique = {rule.condition.text: rule for rule in reversed(rules)}
    kept = tuple(rule for rule in rules if unique[rule.condition.text] is rule)
    doc = table.get("doc", str).strip()
    return Launch(name, op, doc, tuple(arguments.values()), kept, tuple(steps), queries)


def _renamed(reason: str, values: dict[str, Expression]) -> str:
    """A reason that starts with a kernel's argument starts with the call's name for it."""
    subject, space, rest = reason.partition(" ")
    renamed = subject in values and isinstance(values[subject].tree, ast.Name)
    return f"{values[subject].text}{space}{rest}" if renamed else reason

"""Show what is built for each op and target, and which rule prunes the rest."""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from archkiln.commands import options as shared
from archkiln.commands.output import Outcome, table

if TYPE_CHECKING:
    from archkiln.compiler.matrix import Matrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add(parser, "project", "targets", "ops", "cross-run")


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.plan import load_project, make_plan
    from archkiln.compiler.selection import wanted_targets

    matrix, launches = load_project(options.project)
    targets = wanted_targets(matrix, " ".join(options.targets), options.cross_run)
    plan = make_plan(matrix, launches, targets, " ".join(options.ops))
    names = [target.name for target in plan.targets]
    ops: dict[str, Any] = {op: {n: {"built": [], "pruned": {}} for n in names} for op in plan.ops}
    # Instances of one schedule that share a fate are shown as one line.
    fates: dict[str, dict[tuple[str, str], dict[str, list[str]]]] = {op: {} for op in plan.ops}
    for instance in plan.candidates:
        op = instance.kernel.op
        for name in names:
            if rule := instance.pruned.get(name):
                ops[op][name]["pruned"][instance.name] = rule
            else:
                ops[op][name]["built"].append(instance.name)
            key = (f"{instance.kernel.name}.{instance.schedule.name}", rule or "")
            values = "/".join(instance.labels.values())
            fates[op].setdefault(key, defaultdict(list))[name].append(values)

    sections = []
    for op in plan.ops:
        rows = []
        order = list(dict.fromkeys(schedule for schedule, _ in fates[op]))
        for schedule, rule in sorted(fates[op], key=lambda key: (order.index(key[0]), key[1])):
            by_values = defaultdict(list)
            for name, labels in fates[op][schedule, rule].items():
                by_values[" ".join(labels)].append(name)
            for values, sharing in by_values.items():
                where = "all" if sharing == names and len(names) > 1 else " ".join(sharing)
                fate = f"pruned: {rule}" if rule else "built"
                rows.append((schedule, where, fate, values))
        sections.append(table((op, "targets", "", "instances"), rows, left=4))
    counts = (
        [
            op,
            *(
                f"{len(t['built'])} of {len(t['built']) + len(t['pruned'])}"
                for t in targets.values()
            ),
        ]
        for op, targets in ops.items()
    )
    sections.append(table(["built", *names], counts))
    data = {"targets": [asdict(target) for target in plan.targets], "ops": ops}
    data["jobs"] = _jobs(matrix, names)
    return Outcome(data, "\n\n".join(sections))


def _jobs(matrix: Matrix, targets: list[str]) -> dict[str, list[dict[str, str]]]:
    """What workflows fan out over."""
    release = matrix.release
    return {
        "images": [
            {"line": line.name, "target": target.name}
            for line in release.lines.values()
            for target in matrix.targets_of(line)
            if target.name in targets
        ],
        "wheels": [
            {"wheel": wheel, "platform": platform.tag, "runner": platform.runner}
            for wheel in release.wheels
            for platform in release.platforms.values()
        ],
    }

"""A kernel's variants (code) and schedules (data), merged into one record per schedule."""

import re
from collections.abc import Callable, Collection
from math import prod

from archkiln.compiler.arguments import declare, read_rules, with_lets
from archkiln.compiler.matrix import Matrix
from archkiln.compiler.model import Family, Schedule, TensorMap
from archkiln.compiler.tables import Scope, Table
from archkiln.expressions import Expression
from archkiln.names import split_list, target_name

_VARIANT_KEYS = (
    "header", "entry", "needs", "can", "cost", "instructions", "parameters", "let", "requires",
    "threads", "blocks_per_unit", "shared_bytes", "grid", "block", "cluster", "early_start",
    "tensor_maps", "candidates",
)  # fmt: skip
_SCHEDULE_KEYS = ("variant", "needs", "targets", "when")
_MOST_VALUES, _MOST_CANDIDATES = 64, 2**16


def read_schedules(kernel: Table, read: Callable[[str, Table], Schedule]) -> tuple[Schedule, ...]:
    variants = dict(kernel.tables("variants", required=True))
    for variant in variants.values():
        variant.allow(*_VARIANT_KEYS)
    schedules = [read(*named) for named in kernel.tables("schedules", required=True)]
    for name in variants.keys() - {schedule.variant for schedule in schedules}:
        variants[name].fail("", "no schedule uses this variant. Add one, or remove the variant.")
    return tuple(schedules)


def read_candidates(variant: Table, matrix: Matrix) -> tuple[Family, ...]:
    """`candidates` is a table, or a list of them."""
    several = isinstance(variant.items.get("candidates", []), list)
    listed = (
        variant.list_of("candidates", dict, []) if several else [variant.get("candidates", dict)]
    )
    parameters = variant.list_of("parameters", str, [])
    families = []
    for index, items in enumerate(listed):
        where = variant.key_path("candidates") + (f"[{index}]" if several else "")
        table = Table(variant.path, where, items)
        table.allow("needs", *parameters)
        known = dict.fromkeys(name for name in parameters if name not in items)
        values = {}
        for name in (name for name in items if name != "needs"):
            values[name] = table.expressions(name, known, _MOST_VALUES)
            known[name] = None
        needs = table.expression("needs", dict.fromkeys(matrix.features), 1)
        families.append(Family(needs, values))
    if sum(prod(map(len, family.values.values())) for family in families) > _MOST_CANDIDATES:
        variant.fail("candidates", f"gives over {_MOST_CANDIDATES} combinations. List fewer.")
    return tuple(families)


def read_schedule(
    kernel: Table,
    kernel_scope: Scope,
    static_names: Collection[str],
    matrix: Matrix,
    name: str,
    table: Table,
) -> Schedule:
    """`static_names` are those known when an instance is compiled."""
    variants = dict(kernel.tables("variants", required=True))
    variant = variants[table.choice("variant", table.get("variant", str), "variant", variants)]
    listed = variant.list_of("parameters", str, [])
    table.allow(*_SCHEDULE_KEYS, *listed)
    parameters = {
        declare(variant, "parameters", p, kernel_scope): table.get(p, int) for p in listed
    }
    scope = with_lets(variant, {**kernel_scope, "units": None, **parameters})
    for rule in read_rules(variant, scope):
        if rule.condition.constant is None:
            variant.fail("requires", f"{rule.reason!r} may use only parameters. Move it to `can`.")
        if not rule.condition.constant:
            table.fail("", f"{rule.reason}. Change this schedule's parameters.")

    def static(key: str, default: int | None = None) -> Expression:
        expression = variant.expression(key, scope, default)
        if late := sorted(expression.names - set(static_names)):
            variant.fail(key, f"must be known at compile time, but {late[0]!r} is not.")
        return expression

    features = dict.fromkeys(matrix.features)
    targets = map(target_name, split_list(_target_texts(table)))
    threads = static("threads")
    header = variant.path.parent / variant.get("header", str)
    if not header.is_file():
        variant.fail("header", f"there is no file {header}.")
    entry = variant.get("entry", str)
    if not re.fullmatch(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", entry, re.ASCII):
        variant.fail("entry", f"{entry!r} is not the name of a C++ function template.")
    return Schedule(
        name=name,
        where=f"{table.path}: {table.where}",
        variant=table.get("variant", str),
        header=header,
        entry=entry,
        parameters=parameters,
        needs=tuple(source.expression("needs", features, 1) for source in (variant, table)),
        targets=tuple(table.choice("targets", t, "target", matrix.targets) for t in targets),
        can=variant.expression("can", scope, 1),
        when=table.expression("when", scope, 1),
        cost=variant.expression("cost", scope) if "cost" in variant.items else None,
        instructions=_instructions(variant, matrix),
        threads=threads,
        blocks_per_unit=static("blocks_per_unit", 1),
        shared_bytes=static("shared_bytes", 0),
        grid=variant.expressions("grid", scope, 3),
        block=variant.expressions("block", scope, 3, []) or (threads,),
        cluster=variant.expression("cluster", scope, 1),
        early_start=static("early_start", 0),
        tensor_maps=tuple(_tensor_map(*named, scope) for named in variant.tables("tensor_maps")),
    )


def _target_texts(table: Table) -> list[str]:
    typed = table.items.get("targets")
    return [typed] if isinstance(typed, str) else table.list_of("targets", str, [])


def _instructions(variant: Table, matrix: Matrix) -> dict[str, str]:
    table = variant.table("instructions", required=True)
    known = [*matrix.features, *matrix.toolchains]
    return {table.choice(k, k, "feature or backend", known): table.get(k, str) for k in table.items}


def _tensor_map(name: str, table: Table, scope: Scope) -> TensorMap:
    table.allow("pointer", "element_bytes", "swizzle_bytes", "sizes", "strides", "box")
    sizes, box = table.expressions("sizes", scope, 5), table.expressions("box", scope, 5)
    strides = table.expressions("strides", scope, 4, [])
    if not len(sizes) == len(box) == len(strides) + 1:
        table.fail("sizes", "give a box entry for each size, and a stride for all but the first.")
    return TensorMap(
        name=name,
        pointer=table.expression("pointer", scope),
        element_bytes=table.expression("element_bytes", scope, 1),
        swizzle_bytes=table.expression("swizzle_bytes", scope, 0),
        sizes=sizes,
        strides=strides,
        box=box,
    )

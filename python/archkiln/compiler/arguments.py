"""The arguments of kernels and calls, and the rules that their types imply."""

import ast
import re
from collections.abc import Iterable
from dataclasses import replace

from archkiln.compiler.model import Argument, Rule
from archkiln.compiler.tables import Scope, Table
from archkiln.expressions import DTYPE_CODES, Expression, Number, Word, WordAxis, any_of

# Element types of pointers: the C++ type and its alignment.
POINTEES = {
    "void": ("void", 1), "float": ("float", 4), "int8": ("int8_t", 1), "uint8": ("uint8_t", 1),
    "int32": ("int32_t", 4), "uint32": ("uint32_t", 4),
}  # fmt: skip
SCALARS = {"size": "int32_t", "stride": "int64_t", "integer": "int64_t", "float": "float"}
LARGEST = {"size": 2**31 - 1, "stride": 2**40 - 1}
RESERVED = (
    "kernel",
    "when",
    "device",
    "stream",
    "target",
    "units",
    "workspace",
    "threads",
    "shared_bytes",
)


def declare(table: Table, key: str, name: str, scope: Scope) -> str:
    """Check a new name against those already in scope."""
    if table.identifier(key, name) in scope or name in RESERVED:
        table.fail(key, f"the name {name!r} is already taken. Choose another.")
    return name


def read_arguments(table: Table, scope: Scope) -> tuple[Argument, ...]:
    arguments: dict[str, Argument] = {}
    for key in table.items:
        for argument in _arguments(table, declare(table, key, key, scope)):
            declare(table, key, argument.name, {**scope, **dict.fromkeys(arguments)})
            arguments[argument.name] = argument
    dtypes = [name for name, argument in arguments.items() if argument.is_dtype]
    for pointer in (argument for argument in arguments.values() if argument.holds):
        table.choice(f"{pointer.name}.holds", pointer.holds, "axis of float types", dtypes)
    return tuple(arguments.values())


def with_arguments(table: Table, scope: Scope, arguments: Iterable[Argument]) -> Scope:
    """The scope, widened by these arguments and the words among their values."""
    widened, arrays = dict(scope), dict[str, list[str]]()
    for argument in arguments:
        if argument.array:
            arrays.setdefault(argument.array, []).append(argument.name)
        for name, meaning in _meanings(argument).items():
            if widened.setdefault(name, meaning) != meaning:
                table.fail("args", f"{name!r} would have two meanings. Rename one of them.")
    for array, elements in arrays.items():
        widened[declare(table, "args", f"{array}_alignment", widened)] = _alignment(elements)
    return widened


def _meanings(argument: Argument) -> Scope:
    if argument.is_dtype or not argument.symbols:
        return {argument.name: None, **argument.symbols}
    axis = WordAxis(argument.name)
    axis.words = tuple(map(Word, argument.symbols.values()))
    for word, spelling in zip(axis.words, argument.symbols, strict=True):
        word.spelling = spelling
    return {argument.name: Expression(ast.Name(axis)), **{w.spelling: w for w in axis.words}}


def _alignment(names: list[str]) -> Expression:
    """The largest power of two, up to 16, that divides them all."""
    tests = {power: " and ".join(f"{n} % {power} == 0" for n in names) for power in (16, 8, 4, 2)}
    return Expression("".join(f"{power} if {test} else " for power, test in tests.items()) + "1")


def with_lets(table: Table, scope: Scope) -> Scope:
    """The scope, widened by the table's named expressions."""
    widened = dict(scope)
    lets = table.table("let")
    for name in lets.items:
        widened[declare(lets, name, name, widened)] = lets.expression(name, widened)
    return widened


def read_rules(table: Table, scope: Scope) -> list[Rule]:
    requires = table.table("requires")
    return [Rule(reason, requires.expression(reason, scope)) for reason in requires.items]


def range_rules(arguments: Iterable[Argument]) -> list[Rule]:
    rules = []
    for argument in arguments:
        name = argument.name
        if argument.values:
            reason = f"{name} must be one of {', '.join(argument.values)}"
            rules.append(Rule(reason, Expression(f"{name} in {list(argument.values.values())}")))
        elif largest := LARGEST.get(argument.kind):
            reason = f"{name} must be from 0 to {largest}"
            rules.append(Rule(reason, Expression(f"0 <= {name} <= {largest}")))
    return rules


def pointer_rules(arguments: Iterable[Argument], empty: Expression) -> list[Rule]:
    rules = []
    for argument in (a for a in arguments if a.kind == "pointer"):
        name = argument.name
        if argument.default is None:
            rules.append(
                Rule(f"{name} must not be null", any_of(empty, Expression(f"{name} != 0")))
            )
        if (alignment := POINTEES[argument.pointee.removeprefix("const ")][1]) > 1:
            reason = f"{name} must be aligned to {alignment} bytes"
            rules.append(Rule(reason, Expression(f"{name} % {alignment} == 0")))
        if argument.holds:
            reason = f"{name} must be aligned to its element size"
            rules.append(Rule(reason, Expression(f"{name} % bytes_of({argument.holds}) == 0")))
    return rules


def _arguments(parent: Table, name: str) -> list[Argument]:
    """An array, such as "stride[3]", is an argument for each element."""
    declared = parent.items[name]
    array = isinstance(declared, str) and re.fullmatch(r"(.*)\[\s*([1-9])\s*\]\s*", declared)
    if not array:
        return [_argument(parent, name, declared)]
    element = _argument(parent, name, array[1])
    return [replace(element, name=f"{name}{i}", array=name) for i in range(int(array[2]))]


def _argument(parent: Table, name: str, declared: object) -> Argument:
    if not isinstance(declared, dict):
        declared = {"values" if isinstance(declared, list) else "type": declared}
    table = Table(parent.path, parent.key_path(name), declared)
    if "after_stream" in declared:
        rest = {key: value for key, value in declared.items() if key != "after_stream"}
        argument = _argument(parent, name, rest)
        if argument.default is None:
            table.fail("after_stream", "is for arguments that have a default. Add one.")
        return replace(argument, after_stream=table.get("after_stream", bool))
    if "values" in declared:
        table.allow("values", "default")
        values = _axis_values(table)
        label = str(declared.get("default", ""))
        code = values[table.choice("default", label, "value", values)] if label else None
        return Argument(name, "axis", values=values, default=code)

    table.allow("type", "default", "holds")
    pointers = [f"{const}{pointee}*" for pointee in POINTEES for const in ("", "const ")]
    spelled = re.sub(r"\s+\*", "*", " ".join(table.get("type", str).split()))
    kind = table.choice("type", spelled, "type", [*SCALARS, *pointers])
    default: Number | None = None
    if "default" in declared:
        real = kind == "float" and isinstance(declared["default"], float)
        default = table.get("default", float) if real else table.get("default", int)
        if not abs(default) < 2**62 or (kind in pointers and default):
            table.fail("default", f"a {kind} cannot default to {default}. Use 0.")
    holds = table.get("holds", str) if "holds" in declared else ""
    if holds and not kind.endswith("void*"):
        table.fail("holds", f"is for void pointers, and this is a {kind}. Remove it.")
    if kind in pointers:
        return Argument(name, "pointer", pointee=kind[:-1], default=default, holds=holds)
    return Argument(name, kind, default=default)


def _axis_values(table: Table) -> dict[str, int]:
    listed = table.get("values", list)
    if not listed or len(set(map(str, listed))) != len(listed):
        table.fail("values", "list at least one value, and each only once.")
    if not isinstance(listed[0], str):
        numbers = table.list_of("values", int)
        if not all(-1 <= number <= LARGEST["size"] for number in numbers):
            table.fail("values", f"numbers must be from -1 to {LARGEST['size']}.")
        return {str(number): number for number in numbers}
    words = [table.identifier("values", word) for word in table.list_of("values", str)]
    if any(word in DTYPE_CODES for word in words):
        return {w: DTYPE_CODES[table.choice("values", w, "float type", DTYPE_CODES)] for w in words}
    return {word: code for code, word in enumerate(words)}

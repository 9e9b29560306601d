"""The rule language of op files: integer expressions in Python's syntax.

One parsed tree is evaluated here, for the plan and `supports()`, and printed as C++ for the
dispatch, so the two cannot disagree.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from archkiln.names import suggest

# The codes of float types are the same in every module; src/device/types.h repeats their order.
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2}

# What else an axis may call a type, by its size in bytes.
_TYPE_NAMES = {
    1: r"(float|b?f|fp|u?int|[ius])8(_\w+)?|(e4m3|e5m2|e3m4|e8m0)\w*",
    2: r"(b?f|fp|u?int|[ius])16|half",
    4: r"(t?f|fp|u?int|[ius])32|single",
    8: r"(float|fp?|u?int|[ius])64",
}


class Word(int):
    """The code of a word that an axis takes, other than those of DTYPE_CODES."""

    spelling: str


class WordAxis(str):
    """The name of such an axis. Its codes count from 0, so they say nothing of a type's size."""

    words: tuple[Word, ...]


def _bytes_of(dtype: int) -> int:
    if not isinstance(dtype, Word):
        return 4 if dtype == DTYPE_CODES["float32"] else 2
    for size, pattern in _TYPE_NAMES.items():
        if re.fullmatch(pattern, dtype.spelling):
            return size
    raise ValueError(
        f"bytes_of cannot tell the size of {dtype.spelling!r}. Name the type as torch does, such "
        "as float8_e4m3fn, or write the sizes out with `if` and `else`"
    )


FUNCTIONS: dict[str, Callable[..., int]] = {
    "ceil_div": lambda a, b: -(-a // b),
    "round_up": lambda a, b: -(-a // b) * b,
    "min": lambda a, b: min(a, b),
    "max": lambda a, b: max(a, b),
    "bytes_of": _bytes_of,
}
_CPP_INFIX: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.And: "&&", ast.Or: "||",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_CPP_CALLS: dict[type, str] = {ast.FloorDiv: "floor_div", ast.Mod: "floor_mod"}
# Every step after parsing recurses, and a `let` that is used twice doubles the tree.
_MOST_CHARACTERS, _MOST_PARTS, _MOST_DEPTH = 100_000, 5_000, 100
_TOO_LARGE = (
    f"the expression is too large: with each `let` written out it may have {_MOST_PARTS} parts, "
    f"{_MOST_DEPTH} deep. Simplify it"
)
_TRUTH_VALUED = (ast.Compare, ast.BoolOp)

Number = int | float


class Expression:
    """An immutable expression. Parsing raises ValueError for anything outside the language."""

    def __init__(self, source: str | Number | ast.expr) -> None:
        if isinstance(source, str):
            source = _parse(source)
        self.tree = source if isinstance(source, ast.expr) else ast.Constant(source)

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.tree)

    @cached_property
    def names(self) -> frozenset[str]:
        nodes = list(ast.walk(self.tree))
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        return frozenset(n.id for n in nodes if isinstance(n, ast.Name) and id(n) not in called)

    @property
    def constant(self) -> Any:
        """The value, or None while it still depends on a name."""
        return self.tree.value if isinstance(self.tree, ast.Constant) else None

    def bind(self, values: Mapping[str, Number | Expression]) -> Expression:
        """Replace names, and work out whatever that settles."""
        return Expression(_fold(self.tree, values))

    def require_small(self) -> Expression:
        """For the result of `bind`, whose size is the product of what went in."""
        _require_small(self.tree, 1)
        return self

    def cpp(self, name: Callable[[str], str]) -> str:
        """C++ over int64_t, given the C++ for each name."""
        return _cpp(self.tree, name)

    def negated(self) -> Expression:
        return Expression(ast.UnaryOp(ast.Not(), self.tree)).bind({})


def all_of(*parts: Expression) -> Expression:
    return Expression(ast.BoolOp(ast.And(), [part.tree for part in parts])).bind({})


def any_of(*parts: Expression) -> Expression:
    return Expression(ast.BoolOp(ast.Or(), [part.tree for part in parts])).bind({})


def _parse(text: str) -> ast.expr:
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(_TOO_LARGE)
    try:
        tree = _normalize(ast.parse(" ".join(text.split()), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not an expression ({error.msg})") from None
    except (RecursionError, MemoryError):  # how Python's parser says that it is too deep
        raise ValueError(_TOO_LARGE) from None
    # With room, so that whatever passed `require_small` can be read back from its text.
    _require_small(tree, 1.5)
    return tree


def _require_small(tree: ast.expr, room: float) -> None:
    waiting, parts = [(tree, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        if (parts := parts + 1) > _MOST_PARTS * room or depth > _MOST_DEPTH * room:
            raise ValueError(_TOO_LARGE)
        if isinstance(node, ast.Constant) and not abs(Expression(node).constant) < 2**63:
            raise ValueError("a number in the expression does not fit 64 bits")
        waiting += [(n, depth + 1) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]


def _normalize(node: ast.expr) -> ast.expr:
    """Check a parsed tree, and spell out chained comparisons, `in` and powers."""
    match node:
        case ast.Constant(value=int() | float() as value) if abs(value) < 2**63:
            return node
        case ast.Constant(value=str() as value):
            raise ValueError(f"write the value {value!r} without quotes")
        case ast.Name():
            return node
        case ast.BinOp(ast.Constant(value=2), ast.Pow(), ast.Constant(value=int() as n)) if n < 63:
            return ast.Constant(2**n)
        case ast.BinOp(op=ast.Div()):
            raise ValueError("'/' is not in the rule language: use '//' or ceil_div(a, b)")
        case ast.BinOp(left, op, right) if type(op) in _CPP_INFIX | _CPP_CALLS:
            return ast.BinOp(_normalize(left), op, _normalize(right))
        case ast.UnaryOp(ast.Not() | ast.USub() as op, operand):
            return ast.UnaryOp(op, _normalize(operand))
        case ast.BoolOp(op, values):
            return ast.BoolOp(op, [_normalize(value) for value in values])
        case ast.IfExp(test, body, orelse):
            return ast.IfExp(_normalize(test), _normalize(body), _normalize(orelse))
        case ast.Compare(
            left, [ast.In() | ast.NotIn() as op], [ast.Tuple(items) | ast.List(items)]
        ):
            left = _normalize(left)
            equal: list[ast.expr] = [ast.Compare(left, [ast.Eq()], [_normalize(i)]) for i in items]
            member = ast.BoolOp(ast.Or(), equal)
            return member if isinstance(op, ast.In) else ast.UnaryOp(ast.Not(), member)
        case ast.Compare(left, ops, rest) if all(type(op) in _CPP_INFIX for op in ops):
            pairs = zip(ops, pairwise(map(_normalize, [left, *rest])), strict=True)
            links: list[ast.expr] = [ast.Compare(a, [op], [b]) for op, (a, b) in pairs]
            return links[0] if len(links) == 1 else ast.BoolOp(ast.And(), links)
        case ast.Call(ast.Name(id=name) as function, arguments, []):
            if name not in FUNCTIONS:
                raise ValueError(f"unknown function {name!r}. {suggest(name, FUNCTIONS)}")
            if len(arguments) != (count := FUNCTIONS[name].__code__.co_argcount):
                raise ValueError(f"{name} takes {count} arguments, not {len(arguments)}")
            return ast.Call(function, [_normalize(argument) for argument in arguments], [])
    raise ValueError(f"{ast.unparse(node)!r} is not in the rule language")


_APPLY: dict[type, Callable[..., Any]] = {
    ast.Add: lambda a, b: a + b, ast.Sub: lambda a, b: a - b, ast.Mult: lambda a, b: a * b,
    ast.FloorDiv: lambda a, b: a // b, ast.Mod: lambda a, b: a % b,
    ast.Eq: lambda a, b: a == b, ast.NotEq: lambda a, b: a != b,
    ast.Lt: lambda a, b: a < b, ast.LtE: lambda a, b: a <= b,
    ast.Gt: lambda a, b: a > b, ast.GtE: lambda a, b: a >= b,
    ast.Not: lambda a: not a, ast.USub: lambda a: -a,
}  # fmt: skip


def _fold(node: ast.expr, values: Mapping[str, Number | Expression]) -> ast.expr:
    def settle(
        apply: Callable[..., Any], rebuild: Callable[..., ast.expr], *parts: ast.expr
    ) -> Any:
        folded = [_fold(part, values) for part in parts]
        known = [part.value for part in folded if isinstance(part, ast.Constant)]
        return ast.Constant(apply(*known)) if len(known) == len(folded) else rebuild(*folded)

    result: ast.expr = node
    match node:
        case ast.Name(id=name) if name in values:
            value = values[name]
            result = value.tree if isinstance(value, Expression) else ast.Constant(value)
        case ast.BinOp(left, op, right):
            result = settle(_APPLY[type(op)], lambda a, b: ast.BinOp(a, op, b), left, right)
        case ast.Compare(left, [test], [right]):
            result = settle(
                _APPLY[type(test)], lambda a, b: ast.Compare(a, [test], [b]), left, right
            )
        case ast.UnaryOp(unary, operand):
            result = settle(_APPLY[type(unary)], lambda a: ast.UnaryOp(unary, a), operand)
        case ast.Call(ast.Name(id="bytes_of"), [dtype]):
            result = _size_of(_fold(dtype, values))
        case ast.Call(ast.Name(id=name) as function, arguments):
            result = settle(FUNCTIONS[name], lambda *a: ast.Call(function, list(a), []), *arguments)
        case ast.IfExp(condition, body, orelse):
            condition = _fold(condition, values)
            if isinstance(condition, ast.Constant):
                return _fold(body if condition.value else orelse, values)
            result = ast.IfExp(condition, _fold(body, values), _fold(orelse, values))
        case ast.BoolOp(logic, parts):
            result = _fold_logic(logic, parts, values)
    return result


def _size_of(dtype: ast.expr) -> ast.expr:
    match dtype:
        case ast.Constant():
            return ast.Constant(_bytes_of(Expression(dtype).constant))
        case ast.IfExp(test, body, orelse):
            return ast.IfExp(test, _size_of(body), _size_of(orelse))
        case ast.Name(id=WordAxis() as axis):
            codes: dict[int, list[int]] = {}
            for word in axis.words:
                codes.setdefault(_bytes_of(word), []).append(int(word))
            *others, last = codes
            return _parse("".join(f"{n} if {axis} in {codes[n]} else " for n in others) + str(last))
    return ast.Call(ast.Name("bytes_of"), [dtype], [])


def _fold_logic(
    logic: ast.boolop, parts: list[ast.expr], values: Mapping[str, Number | Expression]
) -> ast.expr:
    """`and` and `or` give a truth value, as in C++, and not one of their operands."""
    deciding = isinstance(logic, ast.Or)
    open_parts = []
    for part in parts:
        folded = _fold(part, values)
        if not isinstance(folded, ast.Constant):
            open_parts.append(folded)
        elif bool(folded.value) == deciding:
            return ast.Constant(deciding)
    if len(open_parts) == 1 and not isinstance(open_parts[0], _TRUTH_VALUED):
        return ast.Compare(open_parts[0], [ast.NotEq()], [ast.Constant(0)])
    if len(open_parts) < 2:
        return open_parts[0] if open_parts else ast.Constant(not deciding)
    return ast.BoolOp(logic, open_parts)


def _cpp(node: ast.expr, name: Callable[[str], str]) -> str:
    def joined(separator: str, *parts: ast.expr) -> str:
        return f"({separator.join(_cpp(part, name) for part in parts)})"

    match node:
        case ast.Constant(value=float() as real):
            return repr(real)
        case ast.Constant(value=int() as value):
            return f"int64_t({int(value)})"
        case ast.Name(id=identifier):
            return name(identifier)
        case ast.BinOp(left, op, right) if type(op) in _CPP_CALLS:
            return f"rules::{_CPP_CALLS[type(op)]}{joined(', ', left, right)}"
        case ast.BinOp(left, infix, right) | ast.Compare(left, [infix], [right]):
            return joined(f" {_CPP_INFIX[type(infix)]} ", left, right)
        case ast.BoolOp(logic, parts):
            return joined(f" {_CPP_INFIX[type(logic)]} ", *parts)
        case ast.UnaryOp(unary, operand):
            return f"({'!' if isinstance(unary, ast.Not) else '-'}{_cpp(operand, name)})"
        case ast.IfExp(test, body, orelse):
            return f"({_cpp(test, name)} ? {joined(' : ', body, orelse)[1:]}"
        case ast.Call(ast.Name(id=function), arguments):
            return f"rules::{function}{joined(', ', *arguments)}"
    raise AssertionError(ast.dump(node))

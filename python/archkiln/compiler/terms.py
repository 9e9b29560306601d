"""Conditions as plain tuples, and what can be told of them from the ranges of their names.

A term is an integer, a name, `(operator, a, b)`, `("if", condition, a, b)` or a condition. A
condition is 0, 1, `("in", term, low, high)`, `("and", ...)` or `("or", ...)`, and is worth 0 or 1.
Dividing by zero gives 0. A launch would fail there, so this can only add cases.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from math import inf
from typing import Any

from archkiln.expressions import FUNCTIONS, Expression

Term = Any
Range = tuple[Any, Any]  # both ends belong to it
Known = Mapping[Term, Range]  # for every name, and perhaps for other terms

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_DIFFERENCES = {
    ast.Eq: (0, 0), ast.NotEq: (0, 0),
    ast.Lt: (-inf, -1), ast.LtE: (-inf, 0), ast.Gt: (1, inf), ast.GtE: (0, inf),
}  # fmt: skip


def condition_of(node: ast.expr, floats: Collection[str]) -> Term:
    """A test that involves a float becomes a name of its own, of which nothing is known."""
    match node:
        case ast.BoolOp(logic, parts):
            kind = "and" if isinstance(logic, ast.And) else "or"
            return (kind, *(condition_of(part, floats) for part in parts))
        case ast.UnaryOp(ast.Not(), operand):
            return _negated(condition_of(operand, floats))
    try:
        match node:
            case ast.Compare(left, [test], [right]):
                a, b, (low, high) = (
                    _term(left, floats),
                    _term(right, floats),
                    _DIFFERENCES[type(test)],
                )
                # In one order, so that `a < b` and `b <= a` speak of the same term.
                if repr(a) < repr(b):
                    a, b, low, high = b, a, -high, -low
                within = _within(("-", a, b), low, high)
                return _negated(within) if isinstance(test, ast.NotEq) else within
        return _negated(("in", _term(node, floats), 0, 0))
    except FloatingPointError:
        return ("in", f"({Expression(node).text})", 1, inf)


def _term(node: ast.expr, floats: Collection[str]) -> Term:
    match node:
        case ast.Constant(value=int() as value):
            return int(value)
        case ast.Name(id=name) if name not in floats:
            return str(name)
        case ast.Constant() | ast.Name():
            raise FloatingPointError
        case ast.BinOp(left, operator, right):
            return (_OPERATORS[type(operator)], _term(left, floats), _term(right, floats))
        case ast.UnaryOp(ast.USub(), operand):
            return ("-", 0, _term(operand, floats))
        case ast.IfExp(test, body, orelse):
            return ("if", condition_of(test, floats), _term(body, floats), _term(orelse, floats))
        case ast.Call(ast.Name(id="bytes_of"), [dtype]):
            return ("if", ("in", _term(dtype, floats), 0, 0), *map(FUNCTIONS["bytes_of"], (0, 1)))
        case ast.Call(ast.Name(id=function), [first, second]):
            a, b = _term(first, floats), _term(second, floats)
            ceiling = ("-", 0, ("//", ("-", 0, a), b))
            return {"ceil_div": ceiling, "round_up": ("*", ceiling, b)}.get(
                function, (function, a, b)
            )
    return condition_of(node, floats)


def _negated(condition: Term) -> Term:
    kind, *parts = condition
    if kind != "in":
        return ("or" if kind == "and" else "and", *map(_negated, parts))
    term, low, high = parts
    sides = [("in", term, -inf, low - 1)] * (low > -inf) + [("in", term, high + 1, inf)] * (
        high < inf
    )
    return sides[0] if len(sides) == 1 else ("or", *sides)


def _within(term: Term, low: Any, high: Any) -> Term:
    """With constants moved into the range."""
    match term:
        case ("-", rest, int() as constant):
            return _within(rest, low + constant, high + constant)
        case ("-", int() as constant, rest):
            return _within(rest, constant - high, constant - low)
        case ("+", rest, int() as constant) | ("+", int() as constant, rest):
            return _within(rest, low - constant, high - constant)
    return ("in", term, low, high)


def parts_of(term: Term) -> Iterator[Term]:
    """Every name and tuple in it, the innermost first."""
    if isinstance(term, tuple):
        for part in term[1:2] if term[0] == "in" else term[1:]:
            yield from parts_of(part)
    if not isinstance(term, int):
        yield term


def reduced(term: Term, known: Known) -> tuple[Term, int, int]:
    """The term without what is settled, and the least and the most that it can be."""
    if isinstance(term, int):
        return term, term, term
    if isinstance(term, str):
        rest, (low, high) = term, known[term]
    else:
        rest, low, high = _reduced_parts(term, known)
        if told := known.get(term):
            low, high = max(low, told[0]), min(high, told[1])
    # If the two have crossed, what is known contradicts itself, and any value will do.
    return (low, low, low) if low >= high else (rest, low, high)


def reduced_fact(term: Term, known: Known) -> Term:
    """What is left of the condition that a term lies in its known range, without assuming it."""
    return _tested(*_reduced_parts(term, known), *known[term])[0]


def _tested(term: Term, low: int, high: int, least: Any, most: Any) -> tuple[Term, int, int]:
    if high < least or low > most or least > most:
        return 0, 0, 0
    return (1, 1, 1) if least <= low and high <= most else (_within(term, least, most), 0, 1)


def _reduced_parts(term: Term, known: Known) -> tuple[Term, int, int]:
    kind = term[0]
    if kind == "in":
        return _tested(*reduced(term[1], known), term[2], term[3])
    if kind in ("and", "or"):
        deciding, rest = int(kind == "or"), list[Term]()
        for part in term[1:]:
            if (part := reduced(part, known)[0]) == deciding:
                return deciding, deciding, deciding
            if not isinstance(part, int):
                rest += part[1:] if part[0] == kind else [part]
        if not rest:
            return 1 - deciding, 1 - deciding, 1 - deciding
        return (kind, *rest) if len(rest) > 1 else rest[0], 0, 1
    if kind == "if":
        if isinstance(test := reduced(term[1], known)[0], int):
            return reduced(term[2] if test else term[3], known)
        a, b = reduced(term[2], known), reduced(term[3], known)
        return (kind, test, a[0], b[0]), min(a[1], b[1]), max(a[2], b[2])
    a, b = reduced(term[1], known), reduced(term[2], known)
    ends = _ends(kind, a[1:], b[1:])
    return (kind, a[0], b[0]), min(ends), max(ends)


def _ends(operator: str, a: Range, b: Range) -> list[int]:
    """Values between which every result lies."""
    match operator:
        case "+":
            return [a[0] + b[0], a[1] + b[1]]
        case "-":
            return [a[0] - b[1], a[1] - b[0]]
        case "*":
            return [x * y for x in a for y in b]
        case "//":
            divisors = [y for y in (*b, -1, 0, 1) if b[0] <= y <= b[1]]
            return [x // y if y else 0 for x in a for y in divisors]
        case "%" if b[0] == b[1] != 0 and a[0] // b[0] == a[1] // b[0]:
            return [x % b[0] for x in a]
        case "%":
            return [min(0, b[0] + 1), max(0, b[1] - 1)]
    return list(map(FUNCTIONS[operator], a, b))
